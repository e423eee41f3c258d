"""The penalty by parameter, and terms that were anchored elsewhere."""

import pytest
import torch
from torch import nn

import limpet
from limpet.errors import ArgumentError
from tests.helpers import ESTIMATORS, consolidate, data, mlp, shake, value

IMPORTANCES = {"weight": torch.full((1, 1), 3.0), "bias": torch.ones(1)}


@pytest.fixture
def penalty():
    model = nn.Linear(1, 1)
    model.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.ones(1)})
    return limpet.Penalty(model, limpet.Identity(), strength=2.0, anchors="each")


def test_given_anchors_and_their_shares_by_hand(penalty):
    penalty.add(IMPORTANCES, anchors={"weight": torch.full((1, 1), 3.0), "bias": torch.zeros(1)})
    assert penalty.shares() == {"weight": 3 * 2**2, "bias": 1 * 1**2}
    penalty.add(IMPORTANCES)
    assert penalty.shares() == pytest.approx({"weight": 12, "bias": 1})
    assert value(penalty) == pytest.approx(13)


@pytest.mark.parametrize(
    "anchors",
    [
        {"weight": torch.ones(1, 1)},
        {"weight": torch.ones(2, 1), "bias": torch.ones(1)},
        {"weight": torch.full((1, 1), torch.nan), "bias": torch.ones(1)},
        [torch.ones(1, 1), torch.ones(1)],
    ],
)
def test_anchors_that_do_not_fit_are_refused(penalty, anchors):
    with pytest.raises(ArgumentError, match="anchor"):
        penalty.add(IMPORTANCES, anchors=anchors)
    assert penalty.tasks == 0


@pytest.mark.parametrize("name", ["exact", "kronecker"])
def test_shares_add_up_to_the_penalty(name):
    model = mlp()
    penalty = limpet.Penalty(model, ESTIMATORS[name], strength=3.0, anchors="each")
    assert penalty.shares() == {}
    for _ in range(2):
        consolidate(penalty, model, *data())
        shake(model)
    assert penalty.shares().keys() == dict(model.named_parameters()).keys()
    assert sum(penalty.shares().values()) == pytest.approx(value(penalty))
