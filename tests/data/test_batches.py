"""The forms that a batch may take."""

from collections import namedtuple

import numpy as np
import pytest
import torch

import limpet
from tests import reference
from tests.helpers import assert_same, data, mlp

Pair = namedtuple("Pair", "x y")


@pytest.mark.parametrize("max_examples", [None, 7])
def test_nested_batches_are_sliced_together(max_examples):
    model, (x, y) = mlp(), data()
    names = [str(label) for label in y.tolist()]
    loader = [
        {"pair": Pair(x[part], y[part]), "names": names[part], "task": 3, "gain": torch.tensor(1.0)}
        for part in (slice(5), slice(5, 5), slice(5, 7))
    ]

    def forward(model, batch):
        assert batch["task"] == 3
        labels = torch.tensor([int(name) for name in batch["names"]])
        return model(batch["pair"].x * batch["gain"]), labels

    estimator = limpet.DiagonalFisher("empirical", max_examples=max_examples)
    actual = limpet.importance(model, loader, estimator, forward=forward)
    assert_same(actual, reference.fisher(model, x, y, "empirical"))


def test_further_items_of_a_tuple_are_ignored():
    model, (x, y) = mlp(), data()
    assert_same(limpet.importance(model, [[x, y, y + 9]]), reference.fisher(model, x, y))


@pytest.mark.parametrize(
    ("loader", "options", "cause"),
    [
        (torch.zeros(3, 4), {}, "iterable of batches"),
        ({"x": torch.zeros(3, 4)}, {}, "iterable of batches"),
        ((torch.zeros(3, 4), torch.zeros(3)), {}, "single batch in a list"),
        ([torch.eye(4).to_sparse()], {}, "sparse"),
        ([np.zeros((3, 4))], {}, "ndarray"),
        ([(torch.zeros(3, 4), torch.zeros(2))], {}, "different lengths"),
        ([(torch.zeros(3, 4), [0, 1, 2])], {}, "Make it a tensor"),
        ([{"pixels": torch.zeros(3, 4)}], {}, "forward="),
        ([torch.zeros(3, 4)], {"forward": lambda m, x: m(x)}, r"must return \(outputs, targets\)"),
        ([torch.zeros(2, 4)], {"forward": lambda m, x: (m(x).T, None)}, "first axis"),
        ([torch.zeros(3, 4)], {"forward": lambda m, x: ((m(x), x), None)}, "no tensor"),
        ([torch.zeros(3, 4)], {"likelihood": limpet.Gaussian}, "likelihood"),
        ([torch.zeros(3, 4)], {"generator": 3}, "torch.Generator"),
        ([torch.zeros(3, 4)], {"parameters": ["0.wieght"]}, "Did you mean '0.weight'"),
        ([torch.zeros(3, 4)], {"parameters": "0.weight"}, "list of names"),
    ],
)
def test_bad_input_names_its_cause(loader, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        limpet.importance(mlp(dtype=torch.float32), loader, **options)
