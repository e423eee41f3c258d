"""A weight in the mask multiplies its prediction's curvature."""

import math

import pytest
import torch
from torch import distributions as D

import limpet
from limpet import Bernoulli, Categorical, DiagonalFisher, Gaussian, Loss
from tests import reference
from tests.helpers import assert_same, batches, coin, column, data, mlp, times

WEIGHTS = torch.tensor([0.0, 0.5, 1.0, 3.0, 2.0])


def weighted(model, batch):
    return model(batch[0]), *batch[1:]


@pytest.mark.parametrize("kind", ["exact", "empirical"])
@pytest.mark.parametrize("name", ["categorical", "bernoulli", "gaussian"])
def test_each_examples_fisher_is_multiplied(name, kind):
    model, (x, y) = mlp(), data(5)
    y = y if name == "categorical" else torch.rand(5, 3).round()
    each = (reference.fisher(model, x[[n]], y[[n]], kind, name) for n in range(5))
    terms = ({k: w * v for k, v in term.items()} for w, term in zip(WEIGHTS, each, strict=True))
    options = {"likelihood": getattr(limpet, name.title())(), "forward": weighted}
    actual = limpet.importance(model, batches(3, x, y, WEIGHTS), DiagonalFisher(kind), **options)
    assert_same(actual, reference.mean(terms, 5))


def test_class_weights_of_tokens():
    model, x, y = mlp(), torch.randn(2, 4, 4).double(), torch.randint(3, (2, 4))
    by_class = torch.tensor([1, 2, 5])
    actual = limpet.importance(model, [(x, y, by_class[y])], forward=weighted)
    terms = (
        {k: weight * v for k, v in reference.fisher(model, x, y.where(y == c, -100)).items()}
        for c, weight in enumerate(by_class)
        if (y == c).any()
    )
    assert_same(actual, reference.mean(terms, 1))


OUTPUTS = {
    "categorical": (Categorical(), lambda z: z),
    "bernoulli": (Bernoulli(), lambda z: z),
    "gaussian": (Gaussian(), lambda z: z),
    "loss": (Loss(), lambda z: z.square()),
    "normal": (None, lambda z: D.Normal(z, z.exp())),
    "beta": (None, lambda z: D.Beta(z.exp(), 1 + z.square())),
}


@pytest.mark.parametrize(
    ("name", "estimator"),
    [(name, limpet.KroneckerFisher("empirical")) for name in OUTPUTS]
    + [(name, limpet.HessianFree("eigenvector", tolerance=0.2)) for name in OUTPUTS]
    + [(name, DiagonalFisher("sample")) for name in OUTPUTS if name != "loss"]
    + [("gaussian", DiagonalFisher("batched")), ("categorical", limpet.MemoryAware())],
)
def test_a_common_weight_scales_every_estimate(name, estimator):
    (likelihood, head), model = OUTPUTS[name], mlp(4, 3)
    loader = [(data()[0], torch.rand(7, 3).double().softmax(1))]

    def importance(weight):
        def forward(model, batch):
            return head(model(batch[0])), batch[1], torch.full((len(batch[0]),), weight)

        return limpet.importance(model, loader, estimator, likelihood=likelihood, forward=forward)

    assert_same(importance(4.0), {k: 4 * v for k, v in importance(1.0).items()}, 1e-6)


@pytest.mark.parametrize("weight", [-1.0, math.nan, math.inf])
def test_what_is_no_weight_is_refused(weight):
    with pytest.raises(ValueError, match=f"mask holds {weight:g}"):
        limpet.importance(mlp(), [(*data(2), torch.tensor([1, weight]))], forward=weighted)


def test_frames_of_speech_that_are_padding():
    def frames(model, batch):
        return model(batch[0]).log_softmax(-1), None, torch.arange(3) < batch[1][:, None]

    loader = [(torch.ones(2, 3, 1), torch.tensor([3, 1]))]
    actual = limpet.importance(coin(), loader, likelihood=Categorical(-1), forward=frames)
    assert actual["weight"].flatten().tolist() == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize("likelihood", [Gaussian(), Loss()])
def test_weights_that_are_computed_from_the_batch_couple_it(likelihood):
    def balanced(model, x):
        return model(x), torch.zeros_like(x), x[:, 0] / x.mean()

    options = {"estimator": DiagonalFisher("empirical"), "likelihood": likelihood}
    with pytest.raises(ValueError, match="whole_batches=True"):
        limpet.importance(times(), [column(1, 2, 3, 4, 5, 9)], forward=balanced, **options)
