import pytest
import torch
from torch import nn

import limpet
from tests.helpers import coin


def test_the_absolute_value_is_taken_for_each_example():
    """f = w·x + b with w = 0 and b = 1 has ∂f²/∂w = 2x, which cancels over x = ±3."""
    model = nn.Linear(1, 1)
    model.weight.data.zero_()
    model.bias.data.fill_(1)
    loader = [(torch.tensor([[3.0], [-3.0]]), torch.zeros(2, 1))]
    actual = limpet.importance(model, loader, limpet.MemoryAware())
    assert (actual["weight"].item(), actual["bias"].item()) == pytest.approx((6, 2))


def test_ignored_tokens_add_nothing():
    model = coin()
    model.weight.data.fill_(1)
    loader = [(torch.tensor([[[1.0], [5.0], [7.0]]]), torch.tensor([[0, -100, -100]]))]
    assert limpet.importance(model, loader, limpet.MemoryAware())["weight"].tolist() == [[2], [2]]
