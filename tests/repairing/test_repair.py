import copy
import re

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import limpet
from limpet.errors import BadValueError, UnsupportedError
from limpet.limit.projection.changes import Change, base_origins, find_changes
from limpet.repairing import procedure, steps
from limpet.repairing.correction import Correction


def kl(base, model, inputs):
    before, after = (each(inputs).log_softmax(-1).detach() for each in (base, model))
    return float((before.exp() * (before - after)).sum(-1).mean())


def draw(count, *, new, overlap=0.15):
    """New inputs lie mostly in the first eight coordinates, and old ones in the rest."""
    scales = torch.tensor([1.0, overlap] if new else [overlap, 1.0]).repeat_interleave(8)
    return torch.randn(count, 16) * scales


def fit(model, loss, count=80):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.02)
    for _ in range(count):
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def classifiers(overlap=0.15):
    """A base, a copy that has learned other labels, its examples, and old inputs."""
    torch.manual_seed(0)
    base = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
    inputs, tuned = draw(512, new=True, overlap=overlap), copy.deepcopy(base)
    labels = inputs[:, :4].argmax(1)
    fit(tuned, lambda: nn.functional.cross_entropy(tuned(inputs), labels))
    new = list(zip(inputs.split(32), labels.split(32), strict=True))
    return base, tuned, new, {"old": draw(512, new=False, overlap=overlap).split(32)}


def weights(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def same(model, before):
    return all(value.equal(before[name]) for name, value in model.state_dict().items())


def kept_share(report, task=0):
    return float(re.search(r"kept ([\d.]+)%", report.notes[task])[1]) / 100


def test_it_keeps_more_than_scaling_at_the_same_drift_and_says_how_much():
    base, tuned, new, keep = classifiers()
    free, old, fresh = copy.deepcopy(tuned), draw(4096, new=False), draw(4096, new=True)
    before, stream = weights(base), torch.get_rng_state()
    report = limpet.repair(tuned, new, keep, base)
    assert same(base, before)
    assert torch.get_rng_state().equal(stream)
    assert report.within_limit
    assert 0.02 < kl(base, tuned, old) < 0.055 < kl(base, free, old) / 4

    def gain(model):
        losses = (
            nn.functional.cross_entropy(m(fresh), fresh[:, :4].argmax(1)) for m in (base, model)
        )
        return float((next(losses) - next(losses)).detach())

    scaled, whole = copy.deepcopy(free), gain(free)
    assert kept_share(report) == pytest.approx(gain(tuned) / whole, abs=0.05)
    while kl(base, scaled, old) > 0.05:
        for ours, theirs in zip(scaled.parameters(), base.parameters(), strict=True):
            ours.data.lerp_(theirs.data, 0.02)
    assert gain(tuned) > gain(scaled) + 0.1 * whole


def test_steps_that_harm_are_dropped(monkeypatch):
    base, tuned, new, keep = classifiers()
    closed_form = copy.deepcopy(tuned)
    monkeypatch.setattr(steps, "RATE", 100.0)
    limpet.repair(tuned, new, keep, base)
    monkeypatch.setattr(procedure, "_NOT_WORTH_STEPS", 1e9)
    limpet.repair(closed_form, new, keep, base)
    assert same(tuned, weights(closed_form))


def test_a_correction_gives_the_same_outputs_in_the_weights_as_beside_them():
    base = nn.Sequential(nn.Conv2d(5, 4, 2, padding=1), nn.Flatten(), nn.Linear(48, 2))
    model, images = copy.deepcopy(base), torch.randn(8, 5, 2, 3)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter)
    correction = Correction(find_changes(model, base_origins(model, base)), [], set())
    for parameter in correction.parameters:
        parameter.data.normal_()
    plain = model(images)
    with correction.attached():
        beside = model(images)
    correction.add_to_weights(1.0)
    assert not torch.allclose(beside, plain, atol=0.1)
    assert torch.allclose(model(images), beside, atol=1e-3)


def test_a_correction_of_an_upper_factor_is_in_the_outputs_only_while_it_is_attached():
    layer, inputs = nn.Linear(4, 6), torch.randn(8, 4)
    correction = Correction([], [Change.of(layer.weight, torch.zeros(()), layer)], set())
    correction.parameters[0].data.normal_()
    plain = layer(inputs)
    with correction.attached():
        beside = layer(inputs)
    assert layer(inputs).equal(plain)
    correction.add_to_weights(1.0)
    assert not torch.allclose(beside, plain, atol=0.1)
    assert torch.allclose(layer(inputs), beside, atol=1e-5)


def test_a_wide_layer_needs_no_matrix_of_its_width():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.size = max(self.size, result.numel() if torch.is_tensor(result) else 0)
            return result

    base, inputs = nn.Linear(14_336, 3), torch.randn(2, 32, 14_336)
    tuned = copy.deepcopy(base)
    tuned.weight.data += 0.03 * torch.randn_like(tuned.weight)
    with Largest() as largest:
        assert "kept" in limpet.repair(tuned, [inputs[0]], [inputs[1]], base).notes[0]
    assert largest.size <= inputs.numel()


def test_a_model_within_the_limit_is_unchanged():
    base, tuned, new, keep = classifiers()
    before, drift = weights(tuned), limpet.compare(base, tuned, keep).drift
    report = limpet.repair(tuned, new, keep, base, max_drift=1.01 * drift)
    assert same(tuned, before)
    assert report.drift == pytest.approx(drift, rel=1e-4)
    limpet.repair(tuned, new, keep, base, max_drift=0.9 * drift)
    assert not same(tuned, before)


def test_a_conflict_names_its_kind_and_each_kind_keeps_its_own_limit():
    base, tuned, new, keep = classifiers()
    keep["alike"] = limpet.Keep(draw(256, new=True).split(32), max_drift=0.01)
    report = limpet.repair(tuned, new, keep, base)
    assert kl(base, tuned, draw(4096, new=True)) < 0.012
    assert kept_share(report) < 0.5
    assert "'alike' is the cause" in report.notes[1]


def test_the_limit_holds_on_examples_that_differ_from_those_of_the_search():
    base, tuned, new, keep = classifiers()
    harder = draw(256, new=False, overlap=0.4)
    limpet.repair(tuned, new, {"old": limpet.Keep(keep["old"], held_out=[harder])}, base)
    assert 0.025 < kl(base, tuned, harder) <= 0.05


def test_an_interrupt_at_any_pass_leaves_the_model_as_it_was():
    base, tuned, new, keep = classifiers()
    counted, calls = copy.deepcopy(tuned), []
    counted.register_forward_pre_hook(lambda *_: calls.append(1))
    limpet.repair(counted, new, keep, base)
    before, total = weights(tuned), len(calls)
    for last in range(total - 1, 0, -total // 8):
        calls.clear()

        def interrupt(*_, last=last):
            calls.append(1)
            if len(calls) == last:
                raise KeyboardInterrupt

        with tuned.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
            limpet.repair(tuned, new, keep, base)
        assert same(tuned, before)
        assert not any(m._forward_hooks or m._forward_pre_hooks for m in tuned.modules())


def test_a_convolutional_regressor_with_batch_norm_and_no_labels():
    base = nn.Sequential(nn.Conv2d(2, 4, 2), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(12, 2))
    tuned, images = copy.deepcopy(base), draw(128, new=True).view(-1, 2, 2, 4)
    fit(tuned, lambda: (tuned(images) - 5 * images[:, 0, 0, :2]).square().mean())
    old = draw(512, new=False).view(-1, 2, 2, 4)
    with torch.inference_mode():
        keep = limpet.Keep(old.split(32), likelihood=limpet.Gaussian())
        report = limpet.repair(tuned, [images], keep, base)
    assert tuned.training
    assert 0.02 < (tuned.eval()(old) - base.eval()(old)).square().mean() / 2 < 0.055
    assert "divergence from the base" in report.notes[0]


def test_bad_arguments_are_named():
    model, batches = nn.Linear(4, 2), [torch.randn(8, 4)]
    with pytest.raises(BadValueError, match="base="):
        limpet.repair(model, batches, batches)
    with pytest.raises(BadValueError, match="no kind"):
        limpet.repair(model, batches, {}, nn.Linear(4, 2))
    with pytest.raises(BadValueError, match="'new'"):
        limpet.repair(model, [torch.ones(1, 4)], batches, nn.Linear(4, 2))


@pytest.fixture
def language_model(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    config.initializer_range = 0.1
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "base")
    return lambda **options: transformers.LlamaForCausalLM.from_pretrained(
        tmp_path / "base", **options
    )


def texts(count, *, new):
    """The new ones count through the first half of the vocabulary."""
    counting = (
        torch.randint(16, (count, 1)) + torch.arange(8) * torch.randint(1, 3, (count, 1))
    ) % 16
    return {"input_ids": counting if new else torch.randint(16, 32, (count, 8))}


@pytest.mark.parametrize("quantised", [False, True], ids=["plain", "4-bit"])
def test_a_frozen_adapter_stays_one_that_peft_loads(language_model, tmp_path, quantised):
    peft, options = pytest.importorskip("peft"), {}
    if quantised:
        pytest.importorskip("bitsandbytes")
        four_bits = pytest.importorskip("transformers").BitsAndBytesConfig(load_in_4bit=True)
        options = {"quantization_config": four_bits, "device_map": "cpu"}
    model = peft.get_peft_model(language_model(), peft.LoraConfig(r=4, target_modules="all-linear"))
    new, old = texts(64, new=True), texts(256, new=False)
    fit(model, lambda: model(**new, labels=new["input_ids"]).loss, 20).save_pretrained(tmp_path)
    model = peft.PeftModel.from_pretrained(language_model(**options), tmp_path)
    before = weights(model)
    assert limpet.compare(None, model, [old]).drift > 0.2

    assert kept_share(limpet.repair(model, [new], [old])) > 0.7
    assert not any(p.requires_grad or p.grad is not None for p in model.parameters())
    changed = [name for name, value in model.state_dict().items() if not value.equal(before[name])]
    assert all("lora_" in name for name in changed)
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(language_model(**options), tmp_path)
    assert limpet.compare(None, loaded, [texts(256, new=False)]).drift < 0.055


def test_steps_keep_more_than_the_closed_form_alone(language_model, monkeypatch):
    torch.manual_seed(0)
    base, tuned = language_model(), language_model()
    new, old = texts(64, new=True), texts(256, new=False)
    fit(tuned, lambda: tuned(**new, labels=new["input_ids"]).loss, 20)
    free, closed_form = copy.deepcopy(tuned), copy.deepcopy(tuned)
    limpet.repair(tuned, [new], [old], base)
    monkeypatch.setattr(procedure, "_NOT_WORTH_STEPS", 1e9)
    limpet.repair(closed_form, [new], [old], base)
    lost, without = (limpet.compare(free, each, [new]).drift for each in (tuned, closed_form))
    assert lost < 0.9 * without
    assert limpet.compare(base, tuned, [texts(256, new=False)]).drift < 0.055


def test_an_adapter_without_a_closed_form_is_refused_with_the_remedy(language_model):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(language_model(), peft.IA3Config(init_ia3_weights=False))
    with pytest.raises(UnsupportedError, match="Merge"):
        limpet.repair(model, [texts(16, new=True)], [texts(16, new=False)])


def test_a_frozen_layer_that_is_never_called_is_scaled():
    base = nn.TransformerEncoderLayer(16, 2, 8, batch_first=True).requires_grad_(False)
    tuned = copy.deepcopy(base)
    tuned.self_attn.out_proj.weight.normal_()
    new, old = torch.randn(2, 64, 1, 16)
    keep = limpet.Keep([old], forward=lambda model, batch: (model(batch)[:, 0], None))
    assert 0.02 < limpet.repair(tuned, [new], keep, base).drift <= 0.05


def test_a_small_task_is_kept_beside_a_large_one_if_each_has_its_name():
    torch.manual_seed(0)
    base = nn.Linear(12, 3, bias=False)
    tuned = copy.deepcopy(base)
    tuned.weight.data += torch.randn(3, 12)
    large, small, old = (
        torch.randn(count, 12) * torch.where(torch.arange(12) // 4 == part, 1, noise)
        for part, (count, noise) in enumerate([(4096, 0), (32, 0), (512, 0.3)])
    )
    free, pooled = copy.deepcopy(tuned), copy.deepcopy(tuned)
    report = limpet.repair(tuned, {"large": large.split(8), "small": small.split(8)}, [old], base)
    limpet.repair(pooled, [*large.split(8), *small.split(8)], [old], base)
    lost, whole = kl(free, tuned, small), kl(free, base, small)
    assert lost < 0.5 * kl(free, pooled, small)
    assert "of the gain on 'small'" in report.notes[1]
    assert kept_share(report, 1) == pytest.approx(1 - lost / whole, abs=0.1)


def test_large_activations_are_recomputed_with_the_same_result(language_model, monkeypatch):
    torch.manual_seed(0)
    base, tuned = language_model(), language_model()
    new, old = texts(64, new=True), texts(64, new=False)
    fit(tuned, lambda: tuned(**new, labels=new["input_ids"]).loss, 20)
    frugal, held = copy.deepcopy(tuned), [0, 0]
    for place, model in enumerate([tuned, frugal]):

        def count(tensor, place=place):
            held[place] += tensor.numel() * tensor.requires_grad
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            limpet.repair(model, [new], [old], base)
        monkeypatch.setattr(steps, "MOST_ACTIVATIONS", 0)
    assert held[1] < held[0] / 2
    assert not frugal.model.layers[0].gradient_checkpointing
    torch.testing.assert_close(weights(frugal), weights(tuned))
