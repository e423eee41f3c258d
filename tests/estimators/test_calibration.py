import pytest
import torch

import limpet
from limpet import Penalty
from tests import reference
from tests.helpers import ESTIMATORS, assert_same, batches, data, mlp, trained_optimizer


def trace(diagonal):
    return float(reference.flatten(diagonal.values()).sum())


@pytest.mark.parametrize("estimator", [*ESTIMATORS.values(), limpet.Identity()])
def test_only_the_scale_changes_and_it_becomes_the_fishers(estimator):
    model, (x, y) = mlp(), data()
    optimizer = trained_optimizer(model, x, y)
    plain = limpet.importance(model, batches(3, x, y), estimator, optimizer=optimizer)
    penalty = Penalty(model, estimator, strength=1.0, calibrate=True)
    loader = batches(3, x, y)
    one_shot = estimator != ESTIMATORS["eigenvector"]
    penalty.consolidate(iter(loader) if one_shot else loader, optimizer=optimizer)
    scale = trace(reference.fisher(model, x, y)) / trace(plain)
    assert_same(penalty.importance(), {name: scale * values for name, values in plain.items()})


def test_the_trace_comes_from_all_of_sorted_data_and_many_outputs():
    """Under a Gaussian, the Fisher of each of the 40 weights is the mean of x²."""
    model, x = torch.nn.Linear(1, 40, bias=False), torch.linspace(0, 1, 10_000)[:, None]
    penalty = Penalty(model, limpet.Identity(), strength=1.0, calibrate=True)
    penalty.consolidate(iter(x.split(500)), likelihood=limpet.Gaussian())
    assert trace(penalty.importance()) == pytest.approx(40 / 3, rel=0.08)


def test_a_given_diagonal_is_calibrated_on_the_tasks_data():
    model, (x, y) = mlp(), data()
    penalty = Penalty(model, limpet.Identity(), strength=1.0, calibrate=True)
    given = {name: torch.rand_like(p) for name, p in model.named_parameters()}
    with pytest.raises(ValueError, match="batches="):
        penalty.add(given)
    penalty.add(given, batches=[(x, y)])
    assert trace(penalty.importance()) == pytest.approx(trace(reference.fisher(model, x, y)))
    with pytest.raises(ValueError, match="cannot be calibrated"):
        penalty.add({name: 0 * values for name, values in given.items()}, batches=[(x, y)])
