"""Adapted layers of one shape are computed together, with the result of each by itself."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

import limpet
from limpet.errors import MismatchError
from limpet.integrations.peft import lora_adapters
from tests.helpers import Counted, assert_same, data, mlp, value
from tests.integrations.test_peft import gradients


def config(layers, rank=2):
    names = [str(2 * layer) for layer in range(layers + 1)]
    return LoraConfig(r=rank, lora_alpha=3, target_modules=names)


def move(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.detach().add_(torch.randn_like(parameter), alpha=0.2)


def penalty_on(model, rank):
    fisher = limpet.KroneckerFisher(rank=rank)
    return limpet.Penalty(model, fisher, strength=2.0, decay=0.7, adapters=lora_adapters)


@pytest.mark.parametrize("later_rank", [None, 2, 3])
@pytest.mark.parametrize("active", [["later"], ["default", "later"]])
def test_it_equals_the_dense_penalty_on_each_layer(later_rank, active):
    model = get_peft_model(mlp(4, 4, 4, 4, 3), config(3))
    stacked, dense = penalty_on(model, 4), penalty_on(model, None)
    for batch in (data(), data()):
        move(model)
        stacked.consolidate([batch])
        dense.consolidate([batch])
    if later_rank:
        model.add_adapter("later", config(3, later_rank))
        model.base_model.set_adapter(active)
    model.base_model.model[2].lora_A["default"].requires_grad_(False)
    move(model)
    assert value(stacked) == pytest.approx(value(dense))
    assert stacked.shares() == pytest.approx(dense.shares())
    expected = gradients(model, dense.backward)
    assert_same(gradients(model, stacked.backward), expected)
    assert_same(gradients(model, lambda: stacked().backward()), expected)


def operations(layers, strength):
    model = get_peft_model(mlp(*[4] * (layers + 1), 3), config(layers))
    move(model)
    penalty = penalty_on(model, 2)
    penalty.consolidate([data()])
    penalty.backward()  # which checks every row of the base, and allocates the gradients
    penalty.strength = strength
    with Counted() as counted:
        penalty.backward()
    return counted.calls.total()


def test_the_operations_of_a_step_do_not_grow_with_the_layers():
    assert operations(8, 1.0) == operations(2, 1.0)
    assert operations(2, 0.0) == 0


def test_the_one_changed_base_of_a_stack_is_named():
    model = get_peft_model(mlp(4, 4, 4, 4, 3), config(3))
    penalty = penalty_on(model, 2)
    penalty.consolidate([data()])
    penalty.backward()
    model.base_model.model[2].base_layer.weight.data += 0.1
    with pytest.raises(MismatchError, match=r"model\.2\.base_layer"):
        penalty.backward()
