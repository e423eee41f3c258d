import warnings

import pytest
import torch
from torch import nn

import limpet
from limpet.errors import StatisticsMovedWarning


@pytest.fixture
def penalty():
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    penalty = limpet.Penalty(model, limpet.DiagonalFisher(), strength=1.0)
    penalty.consolidate([torch.randn(8, 4)])
    return penalty


def test_statistics_that_moved_are_named_once(penalty):
    penalty.model(torch.randn(8, 4))
    with pytest.warns(StatisticsMovedWarning, match=r"'1'.*freeze_statistics"):
        penalty()
    penalty.model(torch.randn(8, 4))
    with warnings.catch_warnings(action="error"):
        penalty()


def test_frozen_statistics_keep_the_outputs_while_the_weights_get_gradients(penalty):
    model, old = penalty.model, torch.randn(8, 4)
    before = model.eval()(old)
    with limpet.freeze_statistics(model), warnings.catch_warnings(action="error"):
        model.train()(5 + torch.randn(8, 4)).sum().backward()
        penalty.backward()
    assert model[1].bias.grad.tolist() == [8.0] * 3
    assert model[1].training
    assert torch.equal(model.eval()(old), before)
    model.train()(5 + torch.randn(8, 4))
    assert not torch.equal(model.eval()(old), before)
