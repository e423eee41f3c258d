"""The per-example gradients that a user's estimator is given."""

import pytest
import torch

import limpet
from limpet.distributed.processes import Processes
from limpet.gradients.examples import example_gradients
from limpet.task import open_task
from tests import reference
from tests.gradients.test_models import build
from tests.helpers import assert_same, batches

NAMES = ["tied", "position table", "conv groups", "lstm", "bilinear", "experts", "custom function"]


def collect(model, loader, kind, **options):
    """For each chunk, its size and its passes."""
    options |= {"forward": None, "optimizer": None, "generator": None}
    parameters, likelihood = dict(model.named_parameters()), limpet.Categorical(-1)
    with open_task(
        model, parameters, loader, Processes(None), likelihood=likelihood, **options
    ) as task:
        return [(chunk.examples, list(chunk)) for chunk in example_gradients(task, kind)]


def by_example(chunks, like):
    """One dictionary an example, from chunks of one pass."""
    zeros = {name: torch.zeros_like(p) for name, p in like.named_parameters()}
    return [
        zeros | {name: values[example] for name, values in gradients.items()}
        for examples, (gradients,) in chunks
        for example in range(examples)
    ]


@pytest.mark.parametrize("name", NAMES)
def test_each_example_has_the_references_gradient_in_order(name):
    model, x, y = build(name)
    actual = by_example(collect(model, batches(6, x, y), "empirical"), model)
    for found, (inputs, label) in zip(actual, reference.examples(x, y), strict=True):
        log_p = reference.log_likelihood(model.eval()(inputs), label, "categorical")
        assert_same(found, reference.gradient(model, log_p))


@pytest.mark.parametrize("name", NAMES)
def test_the_exact_kinds_squares_sum_to_the_fisher(name):
    model, x, y = build(name)
    squares = (
        {name: values.square().sum(0) for name, values in gradients.items()}
        for _, passes in collect(model, batches(6, x, y), "exact")
        for gradients in passes
    )
    total = {}
    for square in squares:
        total |= {name: total.get(name, 0) + values / len(x) for name, values in square.items()}
    assert_same(total, reference.fisher(model, x, y))


def test_vectors_of_ones_own():
    model, x, _ = build("in-place")
    chunks = collect(model, [x], lambda distribution: [torch.ones_like(distribution.outputs)])
    for found, inputs in zip(by_example(chunks, model), x.split(1), strict=True):
        assert_same(found, reference.gradient(model, model(inputs).sum()))


def test_an_unknown_kind_is_refused():
    model, x, _ = build("in-place")
    with pytest.raises(ValueError, match="kind"):
        collect(model, [x], "batched")
