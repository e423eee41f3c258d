"""A 4-bit or 8-bit base gives the answer of its dequantised twin."""

import bitsandbytes as bnb
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, GPT2Config, LlamaConfig

import limpet
from limpet.errors import MismatchError, UnsupportedError
from limpet.integrations.peft import lora_adapters
from tests.drift.test_drift import divergences
from tests.helpers import assert_same, value
from tests.integrations.test_peft import gradients, train_a_little

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:MatMul8bitLt")

BITS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": {"load_in_4bit": True},
    "int8": {"load_in_8bit": True},
}
SIZES = {"vocab_size": 20, "num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 64}
LOW_RANK = limpet.KroneckerFisher("empirical", rank=8)


def saved(folder, config=None):
    config = config or LlamaConfig(intermediate_size=128, initializer_range=0.2, **SIZES)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def lora():
    return LoraConfig(r=2, lora_alpha=4, target_modules="all-linear")


def quantised(folder, bits):
    config = BitsAndBytesConfig(**BITS[bits])
    return AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map="cpu"
    )


def pair(folder, bits):
    base, twin = quantised(folder, bits), AutoModelForCausalLM.from_pretrained(folder)
    for name, layer in base.named_modules():
        if isinstance(layer, bnb.nn.Linear4bit):
            values = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
        elif isinstance(layer, bnb.nn.Linear8bitLt):
            values = bnb.functional.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB)
        else:
            continue
        plain = twin.get_submodule(name)
        plain.weight.data = values if isinstance(plain, torch.nn.Linear) else values.T.contiguous()
    return get_peft_model(base, lora()).train(), get_peft_model(twin, lora()).train()


def move_alike(model, twin):
    train_a_little(model)
    twin.load_state_dict({n: p for n, p in model.named_parameters() if "lora_" in n}, strict=False)


def text():
    ids = torch.randint(20, (4, 6))
    return [{"input_ids": ids, "labels": ids}]


def penalty_on(model, estimator, batches, **options):
    penalty = limpet.Penalty(model, estimator, strength=2.0, adapters=lora_adapters, **options)
    penalty.consolidate(batches, generator=torch.Generator().manual_seed(0))
    return penalty


@pytest.mark.parametrize(
    "estimator",
    [
        limpet.DiagonalFisher("empirical"),
        limpet.KroneckerFisher("empirical"),
        LOW_RANK,
        limpet.MemoryAware(),
        limpet.Identity(),
        limpet.HessianFree("eigenvector", tolerance=0.05),
    ],
    ids=repr,
)
@pytest.mark.parametrize("bits", BITS)
def test_it_equals_its_twin(bits, estimator, tmp_path):
    (model, twin), batches = pair(saved(tmp_path), bits), text()
    move_alike(model, twin)
    weights = [(p, p.detach().clone()) for p in model.parameters()]
    ours, right = (penalty_on(each, estimator, batches) for each in (model, twin))
    for parameter, (same, values) in zip(model.parameters(), weights, strict=True):
        assert parameter is same
        assert torch.equal(parameter, values)
    assert value(ours) == 0
    move_alike(model, twin)
    model(**batches[0]).loss.backward()
    assert value(ours) == pytest.approx(value(right), rel=1e-3)
    assert_same(gradients(model, ours.backward), gradients(twin, right.backward), 1e-3)
    assert_same(ours.importance(), right.importance(), 1e-3)


def test_gpt2s_transposed_layers(tmp_path):
    (model, twin), batches = pair(saved(tmp_path, GPT2Config(**SIZES)), "nf4"), text()
    move_alike(model, twin)
    estimator = limpet.KroneckerFisher("empirical")
    ours, right = (penalty_on(each, estimator, batches) for each in (model, twin))
    move_alike(model, twin)
    assert value(ours) == pytest.approx(value(right), rel=1e-3)


@pytest.mark.parametrize("bits", BITS)
def test_a_second_adapter_is_held_and_a_file_fits_its_own_base_only(bits, tmp_path):
    (model, twin), batches = pair(saved(tmp_path / "base"), bits), text()
    move_alike(model, twin)
    ours, right = (penalty_on(each, LOW_RANK, batches) for each in (model, twin))
    for each in (model, twin):
        each.add_adapter("second", lora())
        each.set_adapter("second")
    move_alike(model, twin)
    assert value(ours) == pytest.approx(value(right), rel=1e-3)

    ours.save(tmp_path / "penalty.safetensors")
    right.load(tmp_path / "penalty.safetensors")
    assert value(right) == pytest.approx(value(ours), rel=1e-4)
    other = get_peft_model(quantised(saved(tmp_path / "other"), bits), lora())
    penalty = limpet.Penalty(other, LOW_RANK, strength=2.0, adapters=lora_adapters)
    with pytest.raises(MismatchError, match="base weight"):
        penalty.load(tmp_path / "penalty.safetensors")


@pytest.mark.filterwarnings("ignore:Merge lora module")
@pytest.mark.parametrize("bits", ["nf4", "int8"])
def test_a_base_that_was_merged_into_is_refused(bits, tmp_path):
    model, _ = pair(saved(tmp_path), bits)
    penalty = penalty_on(model, LOW_RANK, text())
    train_a_little(model)
    model.merge_adapter()
    with pytest.raises(MismatchError, match="base weight"):
        penalty()


def test_no_dequantised_weight_outlives_its_layers_turn(tmp_path, monkeypatch):
    model, _ = pair(saved(tmp_path), "nf4")
    storages, alive, dequantise = [], [], bnb.functional.dequantize_4bit

    def watched(*arguments):
        alive.append(sum(not storage.expired() for storage in storages))
        values = dequantise(*arguments)
        storages.append(torch.multiprocessing.reductions.StorageWeakRef(values.untyped_storage()))
        return values

    monkeypatch.setattr(bnb.functional, "dequantize_4bit", watched)
    penalty_on(model, LOW_RANK, text())
    assert len(storages) > 14
    assert max(alive) <= 1


def test_a_weight_repacked_for_inference_is_refused(tmp_path):
    model, _ = pair(saved(tmp_path), "nf4")
    weight = lora_adapters(model)[0].weight
    weight.data, _ = bnb.functional._convert_weight_packed_for_cpu(weight.data, weight.quant_state)
    with pytest.raises(UnsupportedError, match="repacked"):
        penalty_on(model, LOW_RANK, text())


def test_a_quantised_copy_can_be_compared_with_its_base(tmp_path):
    model, twin = pair(saved(tmp_path), "nf4")
    base, ids = AutoModelForCausalLM.from_pretrained(tmp_path), torch.randint(20, (4, 9))
    expected = divergences(base(ids).logits, twin(ids).logits)[:, :-1].mean().item()
    report = limpet.compare(base, model, [{"input_ids": ids}])
    assert report.drift == pytest.approx(expected, rel=0.05)
