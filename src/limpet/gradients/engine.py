"""Cuts a task into chunks that fit a memory cap, and runs each chunk's backward passes."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from limpet.data.batches import Batch, take
from limpet.errors import UnsupportedError
from limpet.gradients.backward import Reducer, Stream
from limpet.gradients.memory import MemoryUse, example_bytes
from limpet.gradients.planning import Plan, Planner
from limpet.gradients.runs import Run, Runs
from limpet.likelihoods import Distribution
from limpet.task import Task

CPU_BYTES = 192 * 2**20
ACCELERATOR_BYTES = 2 * 2**30
# The first chunk is verified against autograd, at the cost of two more passes.
_FIRST_CHUNK = 2
# Longer float32 sums in one matrix product lose digits, and larger chunks leave the cache.
_LARGEST_CPU_CHUNK = 4096
_MANY_PASSES = 500
# Sampled outcomes are independent and their gradients have mean zero, so the square of a sum of
# examples' gradients has the mean that the sum of their squares has. It only varies more.
_MOST_SAMPLED_PASSES = 8

ONE_VECTOR: dict[str, Callable[[Distribution, torch.Generator], Tensor]] = {
    "sample": lambda distribution, generator: distribution.sample(generator),
    "empirical": lambda distribution, _: distribution.empirical(),
    "squared-norm": lambda distribution, _: 2 * distribution.counted_outputs(),
}


class Sums(Protocol):
    """What an estimator adds up over a task."""

    def start(self, plan: Plan, distribution: Distribution) -> Sequence[Reducer]:
        """For one chunk's parameters with fast rules."""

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
    with Runs(task) as runs:
        engine = _Engine(task, kind, sums, runs)
        for batch, examples in task.batches():
            engine.add_batch(batch, examples)
    task.require_counted_targets()
    return Tally(
        sum(task.processes.gather(engine.tally.examples)),
        task.processes.union(engine.tally.treatments),
    )


def vectors_of(kind: str, distribution: Distribution, task: Task) -> Iterator[Tensor]:
    if kind == "exact":
        yield from distribution.exact()
    else:
        yield ONE_VECTOR[kind](distribution, task.generator)


def only_rows(vector: Tensor, rows: Tensor) -> Tensor:
    """The vector of some examples of an uncut batch, and zero for the others."""
    rows = rows.to(vector.device)
    return torch.zeros_like(vector).index_copy_(0, rows, vector[rows])


def plan_of(run: Run, planner: Planner, task: Task) -> Plan:
    if run.problem is None:
        return planner.plan(run.graph, run.outputs)
    return Plan(run.graph, general=dict.fromkeys(task.parameters, run.problem))


class _Engine:
    def __init__(self, task: Task, kind: str, sums: Sums, runs: Runs) -> None:
        self._task = task
        self._kind = kind
        self._sums = sums
        self._runs = runs
        self._planner = Planner(task.parameters)
        self._memory = MemoryUse()
        self._on_cpu = True
        self._verified = False
        self._warned = False
        self.tally = Tally()

    def add_batch(self, batch: Batch, examples: int) -> None:
        self.tally.examples += examples
        if self._task.is_whole(batch):
            self._add_whole(batch)
            return
        if examples > 1 and self._memory.bound(batch) is None:
            self._estimate_memory(take(batch, slice(1)))
        start = 0
        while start < examples:
            size = self._next_size(batch, examples - start)
            self._add_chunk(take(batch, slice(start, start + size)), size)
            start += size

    def _estimate_memory(self, example: Batch) -> None:
        """The run is discarded: one example's graph does not show which layers are shared."""
        try:
            run = self._runs.run(example)
        except (UnsupportedError, torch.OutOfMemoryError):
            raise
        except Exception:  # some models need a larger batch, and any other error will recur
            return
        self._note_memory(example, self._planner.unverified(run.graph, run.outputs), run)

    def _note_memory(self, chunk: Batch, plan: Plan, run: Run) -> None:
        self._on_cpu = run.outputs.is_cpu
        if not self._memory.knows(chunk):
            passes = self._passes(run.distribution)
            self._memory.note(chunk, example_bytes(plan, run.outputs, passes))

    def _next_size(self, batch: Batch, left: int) -> int:
        each = self._memory.bound(batch)
        if each is None:
            fitting = _FIRST_CHUNK + 1
        elif self._on_cpu:
            fitting = max(1, min(CPU_BYTES // each, _LARGEST_CPU_CHUNK))
        else:
            fitting = max(1, ACCELERATOR_BYTES // each)
        if not self._verified and left > _FIRST_CHUNK + 1:
            return min(fitting, _FIRST_CHUNK)
        return math.ceil(left / math.ceil(left / fitting))

    def _add_chunk(self, chunk: Batch, examples: int) -> None:
        generator = self._task.generator
        draws = generator.get_state()
        run = self._runs.run(chunk)
        plan = self._add_fast(run)
        self._note_memory(chunk, plan, run)
        self._verified = self._verified or examples > 1
        if general := list(plan.general):
            generator.set_state(draws)  # so that both paths see the same sampled targets
            if examples == 1:
                self._add_general(run, general, None)
                return
            del run, plan
            for example in range(examples):
                alone = self._runs.run(take(chunk, slice(example, example + 1)))
                self._add_general(alone, general, None)
                del alone

    def _add_whole(self, batch: Batch) -> None:
        """The examples may be coupled, so the general path sends each one's vector by itself."""
        generator = self._task.generator
        draws = generator.get_state()
        run = self._runs.run(batch)
        if general := list(self._add_fast(run).general):
            generator.set_state(draws)
            passes = len(batch.rows)
            passes = min(passes, _MOST_SAMPLED_PASSES) if self._kind == "sample" else passes
            self._warn_of_many_passes(passes * self._passes(run.distribution))
            self._add_general(run, general, batch.rows.tensor_split(passes))

    def _add_fast(self, run: Run) -> Plan:
        self._warn_of_many_passes(self._passes(run.distribution))
        plan = plan_of(run, self._planner, self._task)
        for name in plan.uses.keys() - self.tally.treatments.keys() | plan.general.keys():
            self.tally.treatments[name] = plan.treatment(name)
        if plan.uses:
            with torch.no_grad():
                reducers = self._sums.start(plan, run.distribution)
                stream = Stream(run.outputs, reducers, rescale=plan.graph.has_float16)
                vectors = vectors_of(self._kind, run.distribution, self._task)
                for vector, last in _with_last(vectors):
                    stream.send(vector, last=last)
        return plan

    @torch.no_grad()
    def _add_general(self, run: Run, names: list[str], groups: Sequence[Tensor] | None) -> None:
        for vector in vectors_of(self._kind, run.distribution, self._task):
            for part in [vector] if groups is None else (only_rows(vector, g) for g in groups):
                run.gradients(part, names, self._sums.add_gradient)

    def _passes(self, distribution: Distribution) -> int:
        return distribution.exact_passes if self._kind == "exact" else 1

    def _warn_of_many_passes(self, passes: int) -> None:
        if not self._warned and passes > _MANY_PASSES and self._kind == "exact":
            self._warned = True
            warnings.warn(
                f"The exact Fisher of these outputs takes {passes:,} backward passes for each "
                'batch. The kind "sample" estimates it without bias in one.',
                stacklevel=2,
            )


def _with_last(vectors: Iterable[Tensor]) -> Iterator[tuple[Tensor, bool]]:
    """Each vector with whether it is the last. At most two exist at once."""
    previous = None
    for vector in vectors:
        if previous is not None:
            yield previous, False
        previous = vector
    if previous is not None:
        yield previous, True
