"""A training loss in the place of a likelihood."""

import pytest
import torch
from torch.nn import functional as F

import limpet
from limpet import DiagonalFisher, Loss
from tests import reference
from tests.helpers import Net, assert_same, batches, column, data, mlp, times

pytestmark = pytest.mark.filterwarnings("error")
EMPIRICAL = DiagonalFisher("empirical")


def smooth_l1(model, batch):
    return F.smooth_l1_loss(model(batch[0]), batch[1], reduction="none"), None


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none"), None


def test_smooth_l1():
    loader = [(column(1, 2), column(0, 0))]
    actual = limpet.importance(times(), loader, EMPIRICAL, likelihood=Loss(), forward=smooth_l1)
    assert actual["weight"].item() == pytest.approx(2.5)


def test_an_examples_losses_are_added_before_the_gradient_is_squared():
    model, x, y = mlp(), data()[0], torch.randn(7, 3).double()

    def halved_squares(model, batch):
        return (model(batch[0]) - batch[1]).square() / 2, None

    options = {"likelihood": Loss(), "forward": halved_squares}
    actual = limpet.importance(model, batches(4, x, y), EMPIRICAL, **options)
    assert_same(actual, reference.fisher(model, x, y, "empirical", "gaussian"))


@pytest.mark.parametrize(
    "estimator",
    [
        EMPIRICAL,
        DiagonalFisher("batched", batch_size=3),
        limpet.KroneckerFisher("empirical"),
        limpet.HessianFree("eigenvector", tolerance=0.2),
    ],
)
def test_cross_entropy_as_a_loss_is_the_categorical_likelihood(estimator):
    model, loader = mlp(), batches(4, *data())
    actual = limpet.importance(model, loader, estimator, likelihood=Loss(), forward=cross_entropy)
    assert_same(actual, limpet.importance(model, loader, estimator))


def test_a_models_own_loss_serves_in_batches_of_one():
    class Trained(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": F.cross_entropy(super().forward(x), labels)}

    model, (x, y) = Trained(4, 3).double(), data()
    loader = [{"x": x, "labels": y} for x, y in batches(1, x, y)]
    expected = reference.fisher(model, x, y, "empirical", call=torch.nn.Linear.forward)
    assert_same(limpet.importance(model, loader, EMPIRICAL, likelihood=Loss()), expected)
    with pytest.raises(ValueError, match=r'whole batch.*reduction="none"'):
        limpet.importance(model, [{"x": x, "labels": y}], EMPIRICAL, likelihood=Loss())


@pytest.mark.parametrize(
    "estimator", [DiagonalFisher(), DiagonalFisher("sample"), limpet.MemoryAware()]
)
def test_what_needs_more_than_losses_is_refused(estimator):
    with pytest.raises(limpet.errors.UnsupportedError, match='"empirical"'):
        limpet.importance(mlp(), [data()], estimator, likelihood=Loss(), forward=cross_entropy)


def test_logits_are_not_taken_for_losses():
    with pytest.raises(ValueError, match="returned predictions"):
        limpet.importance(mlp(), [data()], EMPIRICAL, likelihood=Loss())


def test_losses_without_a_likelihood_are_pointed_to_it():
    with pytest.raises(ValueError, match=r"limpet\.Loss\(\)"):
        limpet.importance(mlp(), [data()], forward=cross_entropy)


def test_calibration_scales_to_the_mean_squared_gradient():
    model = Net(lambda m, x: m.w(x)[:, 0], w=times())
    penalty = limpet.Penalty(model, limpet.Identity(), strength=1.0, calibrate=True)
    penalty.consolidate([column(1, 2)], likelihood=Loss())
    assert penalty.importance()["w.weight"].item() == pytest.approx(2.5)
