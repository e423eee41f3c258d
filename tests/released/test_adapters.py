"""The release held a base weight and its adapter as one sum, wherever the change was kept."""

import pytest
import torch

from tests.released.penalties import CASES, settle
from tests.released.test_penalties import READINGS, opened

OWN = ["adapter-diagonal", "adapter-kronecker", "adapter-merged"]
TRAINING = ["base-trains-diagonal", "base-trains-kronecker"]


@pytest.fixture(params=["consolidated", "opened"])
def penalty_of(request):
    return opened if request.param == "opened" else lambda name: CASES[name].consolidated()


def assert_released_value(penalty, name):
    torch.testing.assert_close(penalty().detach(), READINGS[f"{name}/value"], rtol=2e-4, atol=0)


@torch.no_grad()
def add_to_base(layer):
    layer.weight += layer.scale * layer.up @ layer.down


@pytest.mark.parametrize("name", OWN + TRAINING)
def test_an_adapter_that_is_merged_in_keeps_its_value(penalty_of, name):
    penalty = penalty_of(name)
    layer = settle(penalty.model, 3)[0]
    add_to_base(layer)
    layer.scale = 0.0
    assert_released_value(penalty, name)


def test_so_does_one_that_peft_merges_and_takes_out_again(penalty_of):
    penalty = penalty_of("peft")
    settle(penalty.model, 3).merge_adapter()
    assert_released_value(penalty, "peft")
    penalty.model.unmerge_adapter()
    assert_released_value(penalty, "peft")


@pytest.mark.parametrize("name", OWN + TRAINING)
def test_a_saved_penalty_lets_an_adapter_be_merged_in_and_begun_anew(name):
    penalty = opened(name)
    layer = settle(penalty.model, 3)[0]
    add_to_base(layer)
    torch.nn.init.zeros_(layer.up)
    assert_released_value(penalty, name)


@pytest.mark.parametrize("name", OWN)
def test_a_base_that_is_unfrozen_later_is_held(penalty_of, name):
    penalty = penalty_of(name)
    layer = settle(penalty.model, 3)[0]
    layer.weight.requires_grad_()
    penalty.backward()
    pull = layer.weight.grad.clone()
    torch.testing.assert_close(layer.up.grad, layer.scale * pull @ layer.down.T)
    assert pull.any()
    # A step that moves the change from the adapter into the base leaves the sum as it was.
    add_to_base(layer)
    torch.nn.init.zeros_(layer.up)
    assert_released_value(penalty, name)
