import copy

import pytest
import torch
from torch import nn

from limpet import Keep
from limpet.errors import MismatchError
from limpet.limit.projection import Projection, adapter_origins, base_origins, moments, path
from limpet.limit.projection.positions import weighted


def minimiser(change, new, old, fraction):
    """By least squares on the objective's residuals, in float64."""
    change, new, old = (
        change.double(),
        new.double() / len(new) ** 0.5,
        old.double() / len(old) ** 0.5,
    )
    ridge = (moments.DAMPING * (new.square().sum(0) + old.square().sum(0))).sqrt().diag()
    kept = (1 - fraction) ** 0.5 * torch.cat([new, ridge])
    removed = fraction**0.5 * torch.cat([old, ridge])
    wanted = torch.cat([kept @ change.T, 0 * removed @ change.T])
    return torch.linalg.lstsq(torch.cat([kept, removed]), wanted).solution.T.float()


def tuned_copy(base):
    model = copy.deepcopy(base)
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return model


def projection(model, base, new, old):
    return Projection(model, base_origins(model, base), Keep([new]), {"old": Keep(old.split(4))})


@pytest.mark.parametrize("examples", [4, 12, 64], ids=["dual", "rows", "dense"])
@torch.no_grad()
def test_each_layer_minimises_the_objective_on_its_own_inputs(examples):
    base = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 3))
    model = tuned_copy(base)
    tuned = copy.deepcopy(model)
    new, old = torch.randn(examples, 16) + 1, torch.randn(examples, 16) * torch.rand(16)
    projection(model, base, new, old).move_to(0.7)
    for place in (0, 2):
        change = tuned[place].weight - base[place].weight
        wanted = minimiser(change, tuned[:place](new), base[:place](old), 0.7)
        assert torch.allclose(model[place].weight - base[place].weight, wanted, atol=1e-4)
        assert torch.allclose(model[place].bias, tuned[place].bias.lerp(base[place].bias, 0.7))


@torch.no_grad()
def test_a_convolution_is_projected_on_its_patches():
    base = nn.Sequential(nn.Conv2d(2, 3, 2, stride=2), nn.Flatten())
    model, new, old = tuned_copy(base), torch.randn(8, 2, 2, 4) + 1, torch.randn(8, 2, 2, 4)
    change = (model[0].weight - base[0].weight).flatten(1)
    projection(model, base, new, old).move_to(0.5)
    patches = (torch.cat(images.split(2, dim=3)).flatten(1) for images in (new, old))
    found = (model[0].weight - base[0].weight).flatten(1)
    assert torch.allclose(found, minimiser(change, *patches, 0.5), atol=1e-4)


def test_the_ends_of_the_path_are_exact():
    base = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)).bfloat16()
    model, inputs = tuned_copy(base), torch.randn(16, 4).bfloat16()
    model(inputs)
    tuned = copy.deepcopy(model)
    moving = projection(model, base, inputs + 1, inputs)
    for fraction, wanted in ((0.6, None), (1, base), (0, tuned)):
        moving.move_to(fraction)
        for name, value in wanted.state_dict().items() if wanted else ():
            assert "batches" in name or model.state_dict()[name].equal(value)


def test_another_architecture_is_refused():
    with pytest.raises(MismatchError, match=r"'weight' has shape \(2, 4\)"):
        base_origins(nn.Linear(4, 3), nn.Linear(4, 2))


def language_model(kind="llama", **lora):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, intermediate_size=24, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=2, **{"target_modules": "all-linear"} | lora)
    )
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    return model.eval()


NEW = Keep([{"input_ids": torch.arange(48).view(6, 8) * 5 % 16}])
OLD = {"old": Keep([{"input_ids": torch.arange(48).view(6, 8) * 3 % 13 + 16}])}


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_projecting_an_adapter_equals_projecting_the_merged_model(kind):
    model = language_model(kind)
    merged, base = copy.deepcopy(model).merge_and_unload(), copy.deepcopy(model).unload()
    Projection(model, adapter_origins(model), NEW, OLD).move_to(0.6)
    Projection(merged, base_origins(merged, base), NEW, OLD).move_to(0.6)
    for ours, theirs in zip(
        model.merge_and_unload().parameters(), merged.parameters(), strict=True
    ):
        assert torch.allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize(
    "lora",
    [
        {"use_dora": True},
        {"target_modules": ["embed_tokens", "v_proj"], "modules_to_save": ["lm_head", "norm"]},
        {"trainable_token_indices": [1, 5]},
    ],
    ids=["dora", "embedding and saved modules", "trainable tokens"],
)
def test_an_adapters_path_ends_at_its_base(lora):
    model, batch = language_model(**lora), NEW.examples[0]
    with model.disable_adapter():
        wanted = model(**batch).logits
    moving = Projection(model, adapter_origins(model), NEW, OLD)
    moving.move_to(0.5)
    assert not torch.allclose(model(**batch).logits, wanted, atol=1e-3)
    moving.move_to(1)
    assert torch.allclose(model(**batch).logits, wanted, atol=1e-5)


def test_a_small_budget_holds_one_input_at_a_time_and_gives_the_same(monkeypatch):
    model = language_model()
    frugal, alive, counts = copy.deepcopy(model), set(), []

    class Counted(moments.Moments):
        def __init__(self):
            super().__init__()
            alive.add(id(self))
            counts.append(len(alive))

        def __del__(self):
            alive.remove(id(self))

    Projection(model, adapter_origins(model), NEW, OLD).move_to(0.6)
    monkeypatch.setattr(path, "Moments", Counted)
    monkeypatch.setattr(path, "LEAST_BYTES", 1)
    monkeypatch.setattr(path, "SHARE_OF_MODEL", 0)
    Projection(frugal, adapter_origins(frugal), NEW, OLD).move_to(0.6)
    assert counts == [1] * 8  # each block's seven layers read four inputs
    for ours, theirs in zip(model.parameters(), frugal.parameters(), strict=True):
        assert torch.allclose(ours, theirs, atol=1e-6)


def test_a_shared_prefix_counts_once_and_padding_not_at_all():
    tokens = torch.tensor([[1, 2, 3, 9, 0], [1, 2, 4, 5, 9]])
    batch = {"input_ids": tokens, "attention_mask": tokens > 0}
    batch["labels"] = tokens.where(tokens == 9, -100)
    (found,) = weighted(language_model(), Keep([batch]), share=1.0)
    context = torch.tensor([[1, 1, 1, 0, 0], [0, 0, 1, 1, 0]]) / 5
    predicting = torch.tensor([[0, 0, 1, 0, 0], [0, 0, 0, 1, 0]]) / 2
    weights = found.weights(tokens.shape, tokens.device).view(2, 5)
    assert torch.allclose(weights, (context + predicting) / 2)


def test_only_the_start_of_a_large_batch_of_texts_is_read():
    batches = weighted(nn.Identity(), Keep([{"input_ids": torch.ones(64, 512)}]), 1.0, most=8)
    assert sum(len(each.batch["input_ids"]) for each in batches) == 8


def test_packed_texts_give_the_same_weights_from_fewer_tokens(monkeypatch):
    tokens = torch.cat([torch.ones(12, 6).long(), torch.randint(2, 32, (12, 6))], 1)
    mask = torch.arange(12) < torch.randint(8, 13, (12, 1))
    batches = [
        {"input_ids": ids, "attention_mask": there, "labels": ids.where(there & (ids > 1), -100)}
        for ids, there in zip(tokens.split(4), mask.split(4), strict=True)
    ]
    model = language_model()
    padded, read = copy.deepcopy(model), []
    for each in (model, padded):
        moving = Projection(
            each, adapter_origins(each), Keep(batches[:2]), {"a": Keep(batches[2:])}
        )
        read.append([])
        each.get_input_embeddings().register_forward_pre_hook(
            lambda _, inputs: read[-1].append(inputs[0].numel())
        )
        moving.move_to(0.6)
        monkeypatch.setattr(path, "packed", lambda _, batches: batches)
    assert sum(read[0]) < 0.6 * sum(read[1])
    torch.testing.assert_close(model.state_dict(), padded.state_dict(), atol=1e-4, rtol=0)


def test_the_blocks_of_a_gram_matrix_make_the_whole():
    rows = torch.randn(20, 300)
    torch.testing.assert_close(moments._gram(rows), rows.T @ rows)
