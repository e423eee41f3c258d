"""Cuts a task into chunks that fit a memory budget, and runs each chunk's backward passes."""

import math
import warnings
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from limpet.data.batches import Batch, example_shapes, take
from limpet.gradients.backward import send_backward
from limpet.gradients.graph import Node
from limpet.gradients.planning import Plan, Planner
from limpet.likelihoods import Distribution
from limpet.support.precision import wide_dtype
from limpet.task import Task

CPU_BUDGET = 192 * 2**20
ACCELERATOR_BUDGET = 2 * 2**30
# Each new shape of input is probed at two batch sizes, so its first two chunks are tiny.
_FIRST_CHUNK, _SECOND_CHUNK = 3, 2
# Longer float32 sums in one matrix product lose digits, and larger chunks leave the cache.
_LARGEST_CPU_CHUNK = 4096
_MANY_PASSES = 500

Deltas = dict[Node, Tensor]

_ONE_VECTOR: dict[str, Callable[[Distribution, torch.Generator], Tensor]] = {
    "sample": lambda distribution, generator: distribution.sample(generator),
    "empirical": lambda distribution, _: distribution.empirical(),
    "squared-norm": lambda distribution, _: 2 * distribution.counted_outputs(),
}


class ChunkSums(Protocol):
    """Reduces the backward passes of one chunk, for the parameters with fast rules."""

    def add(self, deltas: Deltas) -> None: ...

    def finish(self) -> None: ...


class Sums(Protocol):
    """What an estimator adds up over a task."""

    def start(self, plan: Plan, distribution: Distribution) -> ChunkSums: ...

    def add_gradient(self, name: str, gradient: Tensor) -> None:
        """Take one example's gradient from the general path."""


@dataclass
class Tally:
    examples: int = 0
    treatments: dict[str, str] = field(default_factory=dict)


def accumulate(task: Task, kind: str, sums: Sums) -> Tally:
    """Send the vectors of one kind backward for every example, and let `sums` reduce them.

    The tally is that of all processes.
    """
    engine = _Engine(task, kind, sums)
    for batch, examples in task.batches():
        engine.add_batch(batch, examples)
    task.require_counted_targets()
    return Tally(
        sum(task.processes.gather(engine.tally.examples)),
        task.processes.union(engine.tally.treatments),
    )


class _Engine:
    def __init__(self, task: Task, kind: str, sums: Sums) -> None:
        self._task = task
        self._kind = kind
        self._sums = sums
        self._planner = Planner(task.parameters)
        self._chunk_sizes: dict[Hashable, int] = {}
        self._probed_twice: set[Hashable] = set()
        self._float16 = False
        self._warned = False
        self.tally = Tally()

    def add_batch(self, batch: Batch, examples: int) -> None:
        shapes = example_shapes(batch)
        start = 0
        while start < examples:
            size = self._next_size(examples - start, shapes)
            self._add_chunk(take(batch, slice(start, start + size)), size, shapes)
            start += size
            self.tally.examples += size
            self._task.progress.advance(size)

    def _next_size(self, left: int, shapes: Hashable) -> int:
        if shapes not in self._chunk_sizes:
            return left if left <= _FIRST_CHUNK + 1 else _FIRST_CHUNK
        size = self._chunk_sizes[shapes]
        if shapes not in self._probed_twice:
            self._probed_twice.add(shapes)
            size = min(size, _SECOND_CHUNK)
        return math.ceil(left / math.ceil(left / size))

    def _add_chunk(self, chunk: Batch, examples: int, shapes: Hashable) -> None:
        generator = self._task.generator
        draws = generator.get_state()
        general = self._add_fast(chunk, shapes)
        if general and examples > 1:
            generator.set_state(draws)  # so that both paths see the same sampled targets
            for example in range(examples):
                distribution = self._task.distribution(take(chunk, slice(example, example + 1)))
                self._run_passes(distribution, [], general, None)

    def _add_fast(self, chunk: Batch, shapes: Hashable) -> list[str]:
        """Returns the parameters that are left for the general path."""
        distribution = self._task.distribution(chunk)
        self._warn_of_many_passes(distribution)
        plan = self._planner.plan(distribution.outputs, shapes)
        if shapes not in self._chunk_sizes:
            self._chunk_sizes[shapes] = self._chunk_size(plan, distribution)
            self._float16 = self._float16 or plan.graph.has_float16()
        for name in plan.uses.keys() - self.tally.treatments.keys() | plan.general.keys():
            self.tally.treatments[name] = plan.treatment(name)

        nodes = list(dict.fromkeys(use.site.node for uses in plan.uses.values() for use in uses))
        general = list(plan.general)
        with torch.no_grad():
            sums = self._sums.start(plan, distribution)
            alone = len(distribution.outputs) == 1
            self._run_passes(distribution, nodes, general if alone else [], sums)
            sums.finish()
        return general

    def _run_passes(
        self,
        distribution: Distribution,
        nodes: list[Node],
        names: list[str],
        sums: ChunkSums | None,
    ) -> None:
        outputs, parameters = distribution.outputs, self._task.parameters
        targets = [GradientEdge(node, 0) for node in nodes] + [parameters[name] for name in names]
        if not targets:
            return
        for vector in self._vectors(distribution):
            results = send_backward(outputs, vector, targets, rescale=self._float16)
            if sums is not None:
                sums.add({n: d for n, d in zip(nodes, results, strict=False) if d is not None})
            for name, gradient in zip(names, results[len(nodes) :], strict=True):
                if gradient is not None:
                    self._sums.add_gradient(name, gradient)
            del results, vector  # before the next pass allocates as much again
            self._task.progress.advance()

    def _vectors(self, distribution: Distribution) -> Iterator[Tensor]:
        if self._kind == "exact":
            yield from distribution.exact()
        else:
            yield _ONE_VECTOR[self._kind](distribution, self._task.generator)

    def _passes(self, distribution: Distribution) -> int:
        return distribution.exact_passes if self._kind == "exact" else 1

    def _warn_of_many_passes(self, distribution: Distribution) -> None:
        if not self._warned and (passes := self._passes(distribution)) > _MANY_PASSES:
            self._warned = True
            warnings.warn(
                f"The exact Fisher of these outputs takes {passes:,} backward passes for each "
                'batch. The kind "sample" estimates it without bias in one.',
                stacklevel=2,
            )

    def _chunk_size(self, plan: Plan, distribution: Distribution) -> int:
        """How many examples' activations and δ fit the budget."""
        outputs = distribution.outputs
        uses = [use for uses in plan.uses.values() for use in uses]
        passes = max(1, self._passes(distribution))
        held: dict[Node, int] = {}
        for site in (use.site for use in uses):
            size = math.prod(site.output_shape) * min(site.passes_at_once, passes)
            held[site.node] = max(size, held.get(site.node, 0))
        steps = {node for use in uses for node, _ in use.steps}
        numbers = plan.graph.activations(skip=steps) + sum(held.values()) + 3 * outputs.numel()
        budget = CPU_BUDGET if outputs.is_cpu else ACCELERATOR_BUDGET
        fitting = budget * len(outputs) // max(1, numbers * wide_dtype(outputs).itemsize)
        return max(1, min(fitting, _LARGEST_CPU_CHUNK) if outputs.is_cpu else fitting)
