"""Per-example gradients themselves, for estimators that reduce them in a way of their own."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from limpet.data.batches import take
from limpet.gradients.backward import Deltas, Stream
from limpet.gradients.engine import CPU_BYTES, ONE_VECTOR, only_rows, plan_of, vectors_of
from limpet.gradients.planning import Plan, Planner
from limpet.gradients.runs import Run, Runs
from limpet.likelihoods import Distribution
from limpet.support.arguments import check_choice
from limpet.support.precision import wide_dtype
from limpet.task import Task

Vectors = Callable[[Distribution], Iterable[Tensor]]


@dataclass(frozen=True)
class ExampleGradients:
    """The gradients of a few consecutive examples. Read them before asking for the next few.

    Iterating gives a dictionary for each backward vector. It maps the name of each parameter that
    these examples use to a tensor (examples, *shape) of at least float32, which is yours to change.

    Example:
        >>> class Inspect(limpet.Estimator):
        ...     def estimate(self, task):
        ...         for chunk in limpet.extend.example_gradients(task, "sample"):
        ...             print(chunk.examples, [tuple(each["weight"].shape) for each in chunk])
        ...         return limpet.Identity().estimate(task)
        ...     def describe(self):
        ...         return "the identity"
        >>> _ = limpet.importance(torch.nn.Linear(4, 3), [torch.randn(1, 4)], estimator=Inspect())
        1 [(1, 3, 4)]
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
        check_choice("kind", kind, ["exact", *ONE_VECTOR])

    vectors = partial(vectors_of, kind, task=task) if isinstance(kind, str) else kind
    planner = Planner(task.parameters)
    size = max(1, min(8, CPU_BYTES // (8 * sum(p.numel() for p in task.parameters.values()))))
    with Runs(task) as runs:
        for batch, examples in task.batches():
            whole = runs.run(batch) if task.is_whole(batch) else None
            whole_plan = whole and plan_of(whole, planner, task)
            for start in range(0, examples, size):
                piece = slice(start, start + size)
                run = whole or runs.run(take(batch, piece))
                plan = whole_plan or plan_of(run, planner, task)
                rows = batch.rows[piece] if whole else torch.arange(len(run.outputs), device="cpu")
                passes = map(partial(_gradients, task, run, plan, rows), vectors(run.distribution))
                yield ExampleGradients(len(rows), passes)
    task.require_counted_targets()


@torch.no_grad()
def _gradients(task: Task, run: Run, plan: Plan, rows: Tensor, vector: Tensor) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}

    def stack_of(name: str) -> Tensor:
        if name not in found:
            parameter = task.parameters[name]
            shape = (len(rows), *parameter.shape)
            found[name] = parameter.new_zeros(shape, dtype=wide_dtype(parameter))
        return found[name]

    reducers = [_Stacked(plan, name, rows, partial(stack_of, name)) for name in plan.uses]
    Stream(run.outputs, reducers, rescale=plan.graph.has_float16).send(vector, last=True)
    for place, row in enumerate(rows.split(1) if plan.general else ()):

        def receive(name: str, gradient: Tensor, place: int = place) -> None:
            stack_of(name)[place] = gradient

        run.gradients(only_rows(vector, row), plan.general, receive)
    return found


class _Stacked:
    """One parameter's gradients for some rows of the outputs, by its fast rules."""

    def __init__(self, plan: Plan, name: str, rows: Tensor, stack: Callable[[], Tensor]) -> None:
        self.uses = plan.uses[name]
        self._layouts = plan.layouts
        self._rows = rows
        self._stack = stack

    def add(self, deltas: Deltas) -> None:
        for use in self.uses:
            site, layout = use.site, self._layouts[use.site]
            if site.node in deltas:
                inputs = None if site.inputs is None else layout.by_example(site.inputs, self._rows)
                delta = layout.by_example(site.rows(deltas[site.node]), self._rows)
                term = site.gradients(None if inputs is None else site.prepare(inputs), delta)
                stack = self._stack() if use.part is None else self._stack()[:, use.part]
                stack += use.pull_back(term).to(stack.device)

    def finish(self) -> None:
        pass
