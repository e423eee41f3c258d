import copy
import warnings

import pytest
import torch
import transformers
from peft import IA3Config, LoraConfig, get_peft_model
from torch import nn

import limpet
from limpet.integrations.peft import lora_adapters
from tests import reference
from tests.data.test_huggingface import gpt2, padded
from tests.helpers import Net, assert_same, data, mlp, shake, value

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:.*tie_word_embeddings")

ESTIMATORS = [limpet.DiagonalFisher(), limpet.KroneckerFisher(), limpet.Identity()]


def language_model():
    return gpt2(), ["c_attn", "c_fc"], padded()


def mixed_layers():
    model = Net(
        lambda m, x: m.head(m.conv(m.table(x).mT).tanh().mean(2)),
        table=nn.Embedding(6, 3),
        conv=nn.Conv1d(3, 4, 2),
        head=nn.Linear(4, 3),
    )
    return model.double(), ["table", "conv", "head"], torch.randint(6, (7, 5))


def adapted(base, targets, **options):
    config = LoraConfig(r=2, lora_alpha=3, target_modules=targets, **options)
    return get_peft_model(copy.deepcopy(base), config).double()


def train_a_little(model):
    with torch.no_grad():
        for parameter in (p for p in model.parameters() if p.requires_grad):
            parameter += 0.3 * torch.randn_like(parameter)


def merge_into(plain, model):
    """PEFT's own merge."""
    plain.load_state_dict(copy.deepcopy(model).merge_and_unload().state_dict())


def plain_name(name):
    return name.removeprefix("base_model.model.").replace(".base_layer", "")


def gradients(model, differentiate):
    model.zero_grad()
    differentiate()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("anchors", ["latest", "each"])
@pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda estimator: type(estimator).__name__)
@pytest.mark.parametrize("build", [language_model, mixed_layers])
def test_it_equals_the_penalty_on_the_merged_model(build, estimator, anchors):
    plain, targets, batch = build()
    model = adapted(plain, targets)
    names = [
        name
        for name, _ in plain.named_parameters()
        if name.split(".")[-2] in targets and "weight" in name
    ]
    ours = limpet.Penalty(model, estimator, strength=2.0, anchors=anchors, adapters=lora_adapters)
    theirs = limpet.Penalty(plain, estimator, strength=2.0, anchors=anchors, parameters=names)

    for _ in range(2):  # the pretrained model under a fresh adapter, and then a trained one
        ours.consolidate([batch])
        theirs.consolidate([batch])
        train_a_little(model)
        merge_into(plain, model)
        assert value(theirs) > 1e-3
        assert value(ours) == pytest.approx(value(theirs), rel=1e-9)
    assert_same({plain_name(n): v for n, v in ours.importance().items()}, theirs.importance())
    with torch.no_grad():
        assert float(ours()) == pytest.approx(value(theirs), rel=1e-9)

    # The chain rule, through PEFT's own change of each weight.
    pull = gradients(plain, lambda: theirs().backward())
    through_change = sum(
        (layer.get_delta_weight("default") * pull[f"{plain_name(name)}.weight"]).sum()
        for name, layer in model.named_modules()
        if hasattr(layer, "get_delta_weight")
    )
    expected = gradients(model, through_change.backward)
    assert_same(gradients(model, ours.backward), expected)
    assert_same(gradients(model, lambda: ours().backward()), expected)


def test_it_follows_adapters_that_are_switched_merged_and_added():
    model = adapted(mlp(), ["0"])
    penalty = limpet.Penalty(model, limpet.Identity(), strength=2.0, adapters=lora_adapters)
    penalty.consolidate([])
    layer = model.base_model.model[0]
    train_a_little(model)
    first = layer.get_delta_weight("default").detach()
    with model.disable_adapter():
        assert value(penalty) == 0
    model.merge_adapter()
    assert value(penalty) == pytest.approx(float(first.square().sum()))
    model.unmerge_adapter()

    model.add_adapter("second", LoraConfig(r=1, target_modules=["0"], init_lora_weights=False))
    model.double().set_adapter("second")
    second = layer.get_delta_weight("second").detach()
    assert value(penalty) == pytest.approx(float(second.square().sum()))
    assert all("second" in name for name in gradients(model, penalty.backward))
    model.base_model.set_adapter(["default", "second"])
    assert value(penalty) == pytest.approx(float((first + second).square().sum()))


def test_other_trainable_parameters_are_held_as_usual():
    model = adapted(mlp(), ["0"], modules_to_save=["2"])
    penalty = limpet.Penalty(model, limpet.DiagonalFisher(), strength=1.0, adapters=lora_adapters)
    penalty.consolidate([data()])
    assert [plain_name(name) for name in penalty.importance()] == [
        "0.weight",
        "2.modules_to_save.default.weight",
        "2.modules_to_save.default.bias",
    ]


def test_a_half_precision_base_keeps_a_small_change_also_under_autocast():
    model = get_peft_model(mlp(dtype=torch.bfloat16), LoraConfig(r=2, target_modules=["0"]))
    penalty = limpet.Penalty(model, limpet.Identity(), strength=2.0, adapters=lora_adapters)
    penalty.consolidate([])
    layer = model.base_model.model[0]
    up, down = layer.lora_B["default"].weight, layer.lora_A["default"].weight
    nn.init.constant_(up, 1e-4)
    exact = (4 * up.double() @ down.double()).square().sum()
    expected, wanted = gradients(model, exact.backward), exact.item()
    with torch.autocast("cpu", torch.bfloat16):
        assert value(penalty) == pytest.approx(wanted, rel=1e-3)
        assert_same(gradients(model, penalty.backward), expected, 1e-5)


def test_saving_keeps_the_meaning(tmp_path):
    model = adapted(mlp(), ["0"])
    saved, loaded, plain = (
        limpet.Penalty(model, limpet.DiagonalFisher(), strength=1.0, adapters=adapters)
        for adapters in (lora_adapters, lora_adapters, None)
    )
    saved.consolidate([data()])
    saved.save(tmp_path / "penalty")
    loaded.load(tmp_path / "penalty")
    train_a_little(model)
    assert value(loaded) == value(saved) > 0
    with pytest.raises(ValueError, match="adapters=True"):
        plain.load(tmp_path / "penalty")
    with pytest.raises(ValueError, match="cannot be preconditioned"):
        saved.precondition(1.0)


def test_without_adapters_the_factors_are_held_over_several_tasks():
    model = shake(adapted(mlp(), ["0", "2"]))
    penalty = limpet.Penalty(model, limpet.DiagonalFisher(), strength=1.0)
    fishers = []
    for task in (data(), data()):
        penalty.consolidate([task])
        fishers.append(reference.fisher(model, *task))
        train_a_little(model)
    assert all("lora_" in name for name in penalty.importance())
    assert_same(penalty.importance(), {n: v + fishers[1][n] for n, v in fishers[0].items()})


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: adapted(mlp(), ["0"], use_dora=True), "DoRA"),
        (lambda: adapted(mlp(), ["0"], lora_bias=True), "lora_bias"),
        (lambda: adapted(gpt2(), ["lm_head"]), "tied"),
        (lambda: adapted(nn.Sequential(nn.MultiheadAttention(4, 2)), ["0"]), "no plain LoRA"),
        (
            lambda: get_peft_model(mlp(), IA3Config(target_modules=["0"], feedforward_modules=[])),
            "no plain LoRA",
        ),
        (mlp, "no LoRA layer"),
    ],
)
def test_what_is_no_plain_lora_is_refused(build, message):
    penalty = limpet.Penalty(build(), limpet.Identity(), strength=1.0, adapters=lora_adapters)
    with pytest.raises(ValueError, match=message):
        penalty.consolidate([])


def mixture_of_experts():
    config = transformers.Qwen3MoeConfig(
        vocab_size=20,
        hidden_size=8,
        moe_intermediate_size=4,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_experts=3,
        num_experts_per_tok=2,
        experts_implementation="eager",
    )
    experts = {"target_parameters": ["mlp.experts.down_proj"]}
    return transformers.Qwen3MoeForCausalLM(config), ["q_proj"], experts, "experts"


@pytest.mark.parametrize(
    "build",
    [
        mixture_of_experts,
        lambda: (gpt2(), ["c_attn"], {"trainable_token_indices": [1, 2]}, "trainable_tokens"),
        lambda: (gpt2(), ["c_attn", "lm_head"], {}, "lm_head"),
    ],
)
def test_a_layer_that_is_no_plain_lora_holds_its_own_parameters_and_the_rest_their_base(build):
    base, targets, options, other = build()
    model = get_peft_model(base, LoraConfig(r=2, target_modules=targets, **options)).eval()
    ids, fisher = torch.randint(5, (4, 6)), limpet.DiagonalFisher("empirical")
    batch = {"input_ids": ids, "labels": ids}
    penalty = limpet.Penalty(model, fisher, strength=1.0, adapters=lora_adapters)
    with warnings.catch_warnings(record=True, action="always") as caught:
        penalty.consolidate([batch])
    assert not any("adapters=" in str(each.message) for each in caught)

    found = penalty.importance()
    own = {name for name, p in model.named_parameters() if p.requires_grad and other in name}
    assert own
    assert own < found.keys()
    assert all(n.endswith(f"{targets[0]}.base_layer.weight") for n in found.keys() - own)
    model.requires_grad_()
    each = [
        reference.gradient(model, 5 * model(input_ids=row, labels=row).loss) for row in ids.split(1)
    ]
    assert_same(found, {n: sum(g[n] ** 2 for g in each) / len(ids) for n in found}, 1e-4)


@pytest.mark.parametrize("use_dora", [False, True])
def test_the_warning_on_a_fresh_adapter_advises_only_what_is_accepted(use_dora):
    model = adapted(mlp(), ["0"], use_dora=use_dora)
    with pytest.warns(UserWarning, match="zero curvature") as caught:
        limpet.Penalty(model, limpet.DiagonalFisher(), strength=1.0).consolidate([data()])
    assert ("adapters=" in str(caught[0].message)) == (not use_dora)


def test_a_variant_that_joins_a_plain_adapter_on_a_held_layer_is_refused():
    model = adapted(mlp(), ["0", "2"])
    penalty = limpet.Penalty(model, limpet.Identity(), strength=1.0, adapters=lora_adapters)
    penalty.consolidate([])
    model.add_adapter("second", LoraConfig(r=1, target_modules=["0"], use_dora=True))
    with pytest.raises(ValueError, match="DoRA"):
        penalty()


def test_adapters_of_ones_own_are_checked():
    weight, up, down = (nn.Parameter(torch.ones(shape)) for shape in [(3, 4), (3, 2), (2, 4)])
    with pytest.raises(ValueError, match="does not fit"):
        limpet.Adapter(weight, down, up)
    with pytest.raises(TypeError, match="own parameters"):
        limpet.Adapter(weight, up, down.T)
    foreign = [limpet.Adapter(weight, up, down)]
    with pytest.raises(TypeError, match="without calling it"):
        limpet.Penalty(mlp(), limpet.Identity(), strength=1.0, adapters=foreign)
    penalty = limpet.Penalty(mlp(), limpet.Identity(), strength=1.0, adapters=lambda _: foreign)
    with pytest.raises(ValueError, match="not this model's"):
        penalty.consolidate([])


def test_frozen_base_weights_have_no_momentum():
    with pytest.raises(ValueError, match="no optimizer has momentum"):
        limpet.Penalty(mlp(), limpet.HessianFree(), strength=1.0, adapters=lora_adapters)
