"""The built-in parts pass the harnesses, and each kind of mistake is caught by name."""

from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn

import limpet
from limpet.errors import ExtensionError, NotFiniteError
from limpet.extend import (
    Curvature,
    Diagonal,
    Estimator,
    Term,
    check_estimator,
    check_term,
    example_gradients,
)

BUILT_IN = [
    *(limpet.DiagonalFisher(kind) for kind in ("exact", "sample", "empirical")),
    limpet.KroneckerFisher(),
    limpet.KroneckerFisher("sample", merge=True),
    limpet.KroneckerFisher(rank=2),
    limpet.HessianFree("momentum"),
    limpet.HessianFree("eigenvector"),
    limpet.MemoryAware(),
    limpet.Identity(),
]


@pytest.mark.parametrize("estimator", BUILT_IN, ids=repr)
def test_the_built_in_estimators_and_their_terms_pass(estimator):
    sketched = getattr(estimator, "rank", None) is not None
    check_estimator(estimator, depends_on_batches=sketched)


def test_a_model_of_ones_own_is_left_as_it_was():
    model = nn.Sequential(nn.Conv1d(2, 4, 2, groups=2), nn.Flatten(), nn.Linear(8, 1))
    before = {name: values.clone() for name, values in model.state_dict().items()}
    batches = [torch.randn(4, 2, 3)]
    check_estimator(limpet.KroneckerFisher(), model, batches, likelihood=limpet.Gaussian())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@dataclass(frozen=True, eq=False)
class Dense(Term):
    matrix: torch.Tensor

    def multiply(self, changes):
        return self.unflatten(self.matrix @ self.flatten(changes))

    def diagonal(self):
        return self.unflatten(self.matrix.diagonal().clone())

    def scaled(self, factor):
        return replace(self, matrix=factor * self.matrix)


SHAPES = {"weight": (1, 1), "bias": (1,)}
SOUND = torch.tensor([[2.0, 1.0], [1.0, 1.0]])


def test_three_methods_make_a_term():
    assert check_term(Dense(SHAPES, SOUND)) is None


@pytest.mark.parametrize(
    ("matrix", "words"),
    [
        ([[1.0, 2.0], [2.0, 1.0]], "multiply.*eigenvalue -1"),
        ([[1.0, 0.5], [0.0, 1.0]], "multiply.*not symmetric"),
        ([[-1.0, 0.0], [0.0, 1.0]], "check.*negative"),
    ],
)
def test_a_form_that_is_not_semidefinite_is_caught(matrix, words):
    with pytest.raises(ExtensionError, match=words):
        check_term(Dense(SHAPES, torch.tensor(matrix)))


MISTAKES = {
    "multiply": lambda self, changes: Dense.multiply(
        self, {n: c.detach() for n, c in changes.items()}
    ),
    "diagonal": lambda self: self.unflatten(self.matrix.sum(0)),
    "scaled": lambda self, factor: replace(self, matrix=factor**2 * self.matrix),
    "add_product": lambda self, changes, weight, totals: totals.update(self.multiply(changes)),
    "absorb": lambda self, newer: newer,
    "encode": lambda self: ({}, {"matrix": 2 * self.matrix}),
    "absorbe": lambda self, newer: None,
    "fitted": lambda self, weights: self.scaled(2.0),
    "without": lambda self, names: Dense({"weight": (1, 1)}, self.matrix[1:, 1:]),
    "shrunk": lambda self, amount: self.scaled(amount),
}


@pytest.mark.parametrize("method", MISTAKES)
def test_a_wrong_method_is_named(method):
    wrong = type(f"Wrong_{method}", (Dense,), {method: MISTAKES[method]})
    with pytest.raises(ExtensionError, match=f"Wrong_{method}.{method}`"):
        check_term(wrong(SHAPES, SOUND))


def test_a_term_that_is_no_dataclass_or_could_not_be_saved_is_told_so():
    class Undecorated(Dense):
        extra: float

    @dataclass(frozen=True, eq=False)
    class Nested(Dense):
        blocks: dict

    with pytest.raises(ExtensionError, match="@dataclass"):
        Undecorated(SHAPES, SOUND, 1.0)
    with pytest.raises(ExtensionError, match="a term a weight"):
        Nested(SHAPES, SOUND, {"weight": SOUND}).check()


class Made(Estimator):
    def __init__(self, make):
        self.make = make

    def estimate(self, task):
        return self.make(task)

    def describe(self):
        return "a test's own"


def filled(task, value):
    return Curvature.of_diagonals(
        {n: torch.full_like(p, value) for n, p in task.parameters.items()}
    )


def mean_squares(task):
    sums, examples = dict.fromkeys(task.parameters, 0), 0
    for chunk in example_gradients(task, "exact"):
        examples += chunk.examples
        for gradients in chunk:
            for name, values in gradients.items():
                sums[name] = sums[name] + values.square().sum(0)
    return Curvature.of_diagonals({name: total / examples for name, total in sums.items()})


def test_an_estimator_of_ones_own_passes_and_measures_the_coin():
    check_estimator(Made(mean_squares))
    coin = nn.Linear(1, 2, bias=False)
    nn.init.zeros_(coin.weight)
    found = limpet.importance(coin, [torch.ones(3, 1)], Made(mean_squares))["weight"]
    assert found.flatten().tolist() == pytest.approx([0.25, 0.25])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda task: filled(task, len(list(task.batches()))), "other batch sizes"),
        (lambda task: filled(task, float(torch.rand(()))), "task.generator"),
    ],
)
def test_an_estimator_that_cannot_be_relied_on_is_caught(make, words):
    with pytest.raises(ExtensionError, match=words):
        check_estimator(Made(make))


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda task: filled(task, -1.0), ExtensionError, "negative"),
        (lambda task: filled(task, torch.nan), NotFiniteError, "NaN"),
        (lambda _: Curvature([Diagonal.of("bias", torch.ones(5))]), ExtensionError, "shape"),
        (lambda _: Curvature([Diagonal.of("other", torch.ones(3))]), ExtensionError, "'other'"),
        (lambda _: {"bias": torch.ones(3)}, ExtensionError, "no limpet.extend.Curvature"),
    ],
)
def test_every_unsound_estimate_is_refused_and_names_its_estimator(make, error, words):
    penalty = limpet.Penalty(nn.Linear(2, 3), Made(make), strength=1.0)
    with pytest.raises(error, match=words) as caught:
        penalty.consolidate([torch.ones(2, 2)])
    assert "Made" in str(caught.value)
    assert penalty.tasks == 0
