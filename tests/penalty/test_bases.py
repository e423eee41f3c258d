"""Under LoRA a low-rank penalty keeps no copy of the base, and says what it cannot hold."""

import copy
import json
import warnings

import pytest
import torch
from peft import LoraConfig, get_peft_model

import limpet
from limpet.errors import MismatchError, NotHeldWarning, UnreadableError
from limpet.integrations.peft import lora_adapters
from tests.helpers import assert_same, data, mlp, value
from tests.integrations.test_peft import adapted, gradients, merge_into, train_a_little

LOW_RANK = limpet.KroneckerFisher(rank=16)


def held(model, estimator=LOW_RANK, batches=None, **options):
    penalty = limpet.Penalty(model, estimator, strength=2.0, adapters=lora_adapters, **options)
    penalty.consolidate(batches or [data()])
    return penalty


@pytest.fixture
def model():
    model = adapted(mlp(), ["0", "2"])
    train_a_little(model)
    return model


@pytest.mark.parametrize("anchors", ["latest", "each"])
def test_thin_factors_give_the_merged_models_value(model, anchors):
    plain = mlp()
    ours = limpet.Penalty(model, LOW_RANK, strength=2.0, anchors=anchors, adapters=lora_adapters)
    names = ["0.weight", "2.weight"]
    right = limpet.Penalty(
        plain, limpet.KroneckerFisher(), strength=2.0, anchors=anchors, parameters=names
    )
    for batch in (data(), data()):
        merge_into(plain, model)
        ours.consolidate([batch])
        right.consolidate([batch])
        train_a_little(model)
    merge_into(plain, model)
    assert value(ours) == pytest.approx(value(right), rel=1e-5)
    by_autograd = gradients(model, lambda: ours().backward(create_graph=False))
    assert_same(gradients(model, ours.backward), by_autograd)
    assert sorted(ours.shares().values()) == pytest.approx(sorted(right.shares().values()), 1e-5)


def test_the_state_is_far_smaller_than_the_base():
    model = adapted(mlp(256, 256, 3), ["0"])
    penalty = held(model, limpet.KroneckerFisher(rank=2), [data(features=256)])
    assert penalty.state_bytes < 256 * 256 * 8 / 20


def test_a_merged_base_is_refused_until_it_is_restored(model):
    penalty = held(model)
    train_a_little(model)
    before = value(penalty)
    model.merge_adapter()
    with pytest.raises(MismatchError, match=r"base weight '.*0\.base_layer\.weight' has changed"):
        penalty.backward()
    model.unmerge_adapter()
    assert value(penalty) == pytest.approx(before)


def test_a_base_that_starts_to_train_is_copied_in_time(model):
    batches, twin = [data()], copy.deepcopy(model)
    ours, right = held(model, batches=batches), held(twin, limpet.KroneckerFisher(), batches)
    for each, penalty in ((model, ours), (twin, right)):
        base = lora_adapters(each)[0].weight.requires_grad_()
        assert value(penalty) == 0
        base.detach().add_(0.5)
    assert value(ours) == pytest.approx(value(right), rel=1e-5)


def test_a_file_opens_on_its_own_base_only(model, tmp_path):
    penalty = held(model)
    train_a_little(model)
    penalty.save(tmp_path / "penalty.safetensors")
    again, other = (
        limpet.Penalty(each, LOW_RANK, strength=2.0, adapters=lora_adapters)
        for each in (copy.deepcopy(model), adapted(mlp(), ["0", "2"]))
    )
    again.load(tmp_path / "penalty.safetensors")
    assert value(again) == value(penalty) > 0
    with pytest.raises(MismatchError, match="base weight"):
        other.load(tmp_path / "penalty.safetensors")
    assert other.tasks == 0


def test_every_tensor_of_format_2_is_checked(model):
    penalty = held(model)
    state = penalty.state_dict()
    assert json.loads(state["limpet"])["format"] == 2
    for key in state.keys() - {"limpet"}:
        longer = torch.cat([state[key], state[key]])
        for damaged in ({k: v for k, v in state.items() if k != key}, state | {key: longer}):
            with pytest.raises(UnreadableError, match="damaged"):
                penalty.load_state_dict(damaged)


def test_a_tag_never_causes_an_import(model):
    penalty = held(model)
    state = penalty.state_dict()
    state["limpet"] = state["limpet"].replace('"tag": "low-rank"', '"tag": "this:Term"')
    with pytest.raises(UnreadableError, match=r"'this:Term'.*Import"):
        penalty.load_state_dict(state)


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"target_modules": ["2"]}, "2.base_layer.weight"),
        ({"target_modules": ["0"], "modules_to_save": ["2"]}, "2.modules_to_save.later"),
    ],
)
def test_a_later_adapter_beyond_what_is_held_is_named_once(config, name):
    model = get_peft_model(mlp(), LoraConfig(r=2, target_modules=["0"]))
    penalty = held(model)
    model.add_adapter("later", LoraConfig(r=2, **config))
    model.set_adapter("later")
    with pytest.warns(NotHeldWarning, match=name):
        penalty.backward()
    with warnings.catch_warnings(action="error"):
        penalty.backward()


def test_a_later_adapter_on_the_same_layers_is_no_cause_for_alarm(model):
    penalty = held(model)
    model.add_adapter("later", LoraConfig(r=3, target_modules=["0"]))
    model.set_adapter("later")
    with warnings.catch_warnings(action="error"):
        assert value(penalty) > 0  # the first adapter is switched off
