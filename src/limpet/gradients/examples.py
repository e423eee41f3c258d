"""Per-example gradients themselves, for estimators that reduce them in a way of their own."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from limpet.data.batches import example_shapes, take
from limpet.gradients.backward import send_backward
from limpet.gradients.engine import _ONE_VECTOR, CPU_BUDGET
from limpet.gradients.planning import Plan, Planner
from limpet.likelihoods import Distribution
from limpet.support.arguments import check_choice
from limpet.task import Task

Vectors = Callable[[Distribution], Iterable[Tensor]]


@dataclass(frozen=True)
class ExampleGradients:
    """The gradients of a few consecutive examples. Read them before asking for the next few.

    Iterating gives a dictionary for each backward vector. It maps the name of each parameter that
    these examples use to a tensor (examples, *shape) of at least float32, which is yours to change.
    """

    examples: int
    _passes: Iterator[dict[str, Tensor]]

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        return self._passes


def example_gradients(task: Task, kind: str | Vectors = "exact") -> Iterator[ExampleGradients]:
    """Each example's exact gradient by parameter name, a few examples at a time.

    An example's gradient for a vector v in the shape of its outputs f is `∇ (v · f)`. The examples
    are this process's: add up sums with `task.total`, and counts with `task.processes.gather`.

    Args:
        task: What `Estimator.estimate` is given.
        kind: Which vectors go backward. `"empirical"` gives `∇ log p(y | x)` at the true labels,
            `"sample"` the same at labels drawn from the model, and `"squared-norm"` gives
            `∇ ‖f‖²`. `"exact"` gives several gradients an example, whose outer products sum to its
            Fisher. A function from a `Distribution` to vectors gives those.

    Example:
        >>> from limpet.gradients.examples import example_gradients
        >>> def largest_gradients(task):
        ...     largest = {name: torch.zeros_like(p) for name, p in task.parameters.items()}
        ...     for chunk in example_gradients(task, "empirical"):
        ...         for gradients in chunk:
        ...             for name, values in gradients.items():
        ...                 largest[name] = largest[name].maximum(values.abs().amax(0))
        ...     return largest

    Reference: Martens, "New insights and perspectives on the natural gradient method", 2020.
    """
    if isinstance(kind, str):
        check_choice("kind", kind, ["exact", *_ONE_VECTOR])

    def vectors(distribution: Distribution) -> Iterable[Tensor]:
        if not isinstance(kind, str):
            return kind(distribution)
        if kind == "exact":
            return distribution.exact()
        return [_ONE_VECTOR[kind](distribution, task.generator)]

    planner = Planner(task.parameters)
    size = max(1, min(8, CPU_BUDGET // (8 * sum(p.numel() for p in task.parameters.values()))))
    for batch, examples in task.batches():
        for start in range(0, examples, size):
            chunk = take(batch, slice(start, start + size))
            distribution = task.distribution(chunk)
            plan = planner.plan(distribution.outputs, example_shapes(chunk))
            passes = (_gradients(task, plan, distribution, v) for v in vectors(distribution))
            yield ExampleGradients(len(distribution.outputs), passes)
    task.require_counted_targets()


@torch.no_grad()
def _gradients(
    task: Task, plan: Plan, distribution: Distribution, vector: Tensor
) -> dict[str, Tensor]:
    outputs, rescale = distribution.outputs, plan.graph.has_float16()
    found: dict[str, Tensor] = {}
    uses = [(name, use) for name, uses in plan.uses.items() for use in uses]
    edges = [GradientEdge(use.site.node, 0) for _, use in uses]
    deltas = send_backward(outputs, vector, edges, rescale=rescale) if uses else []
    for (name, use), delta in zip(uses, deltas, strict=True):
        if delta is not None:
            site, layout = use.site, plan.layouts[use.site]
            inputs = None if site.inputs is None else site.prepare(layout.by_example(site.inputs))
            term = use.pull_back(site.gradients(inputs, layout.by_example(site.rows(delta))))
            found[name] = found[name] + term if name in found else term
    for example in range(len(outputs) if plan.general else 0):
        alone = torch.zeros_like(vector)
        alone[example] = vector[example]
        targets = [task.parameters[name] for name in plan.general]
        results = send_backward(outputs, alone, targets, rescale=rescale)
        for name, gradient in zip(plan.general, results, strict=True):
            if gradient is not None:
                if name not in found:
                    found[name] = gradient.new_zeros(len(outputs), *gradient.shape)
                found[name][example] = gradient
    return found
