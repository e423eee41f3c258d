"""Scaling an estimate to the trace of the true Fisher, so that strengths carry over."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from limpet.data.batches import Batch, take
from limpet.data.subsets import Reservoir
from limpet.errors import DegenerateError
from limpet.estimators.diagonal_fisher import DiagonalFisher
from limpet.likelihoods import Distribution
from limpet.task import Task
from limpet.terms.curvature import Curvature

EXAMPLES = 2048
# With more outputs than this, one sampled pass gives the trace, also without bias.
_MOST_EXACT_PASSES = 32


class _Recorded:
    """Offers the first pass over the data to a reservoir, since there may be no second."""

    def __init__(self, task: Task, reservoir: Reservoir) -> None:
        self._task = task
        self._reservoir = reservoir
        self.read = False

    def __iter__(self) -> Iterator[Batch]:
        first, self.read = not self.read, True
        for batch, _ in self._task.batches():
            if first:
                self._reservoir.offer(batch)
            yield batch


def _best_kind(task: Task, batch: Batch) -> str:
    """The most exact kind of Fisher that the likelihood can give in a few passes."""
    distribution = task.distribution(batch if task.is_whole(batch) else take(batch, slice(4)))
    kinds = distribution.kinds
    is_slow = kinds[0] == "exact" and distribution.exact_passes > _MOST_EXACT_PASSES
    return "sample" if is_slow else kinds[0]


def calibrated(measure: Callable[[Task], Curvature], task: Task) -> Curvature:
    """What `measure` returns, scaled so that its trace is the Fisher's."""
    curvature, trace, kind = with_fisher_trace(measure, task)
    own, wanted = task.processes.gather((curvature.trace(), trace))[0]
    return scaled_to_fisher(curvature, own, wanted, kind)


def with_fisher_trace(
    measure: Callable[[Task], Curvature], task: Task
) -> tuple[Curvature, float, str]:
    """What `measure` returns, the Fisher's trace, and the kind of Fisher that gave it."""
    # Its own random stream, so that calibrating changes nothing but the scale.
    generator = torch.Generator().manual_seed(task.generator.initial_seed() + 1)
    reservoir = Reservoir(EXAMPLES, generator, by_batch=True)
    recorded = _Recorded(task, reservoir)
    curvature = measure(replace(task, source=recorded))
    if not recorded.read:
        deque(recorded, maxlen=0)

    batches = reservoir.batches(task.processes)
    subset = replace(task, source=batches, generator=generator)
    kinds = task.processes.gather(_best_kind(subset, batches[0]) if batches else "exact")
    kind = max(kinds, key=Distribution.kinds.index)
    return curvature, DiagonalFisher(kind).estimate(subset).trace(), kind


def scaled_to_fisher(curvature: Curvature, own: float, wanted: float, kind: str) -> Curvature:
    if not (own > 0 and 0 < wanted < float("inf")):
        raise DegenerateError(
            f"The curvature cannot be calibrated: its trace is {own:g} and the Fisher's is "
            f"{wanted:g}. Check the model and the data, or pass calibrate=False."
        )
    summary = f"{curvature.summary}; scaled by {wanted / own:.4g} to the trace of the {kind} Fisher"
    return replace(curvature.scaled(wanted / own), summary=summary)
