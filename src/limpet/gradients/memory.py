"""How many examples of a batch fit the memory cap at once."""

import math
from collections import OrderedDict

from torch import Tensor

from limpet.data.batches import Batch
from limpet.data.nesting import tensors
from limpet.gradients.graph import Node
from limpet.gradients.planning import Plan
from limpet.support.precision import wide_dtype

_MOST_SHAPES_REMEMBERED = 32

_Shapes = tuple[tuple[int, ...], ...]


def example_bytes(plan: Plan, outputs: Tensor, passes: int) -> int:
    """One example's activations, the δ that are buffered, and the work on its outputs."""
    held: dict[Node, int] = {}
    for uses in plan.uses.values():
        for use in uses:
            waiting = min(use.site.passes_at_once, passes)
            if waiting > 1 or len(uses) > 1 or not use.rearranged:
                held[use.site.node] = math.prod(use.site.output_shape) * waiting
    steps = {node for uses in plan.uses.values() for use in uses for node, _ in use.steps}
    numbers = plan.graph.activations(skip=steps) + sum(held.values()) + 3 * outputs.numel()
    return max(1, numbers * wide_dtype(outputs).itemsize // len(outputs))


class MemoryUse:
    """The bytes that an example takes, by the shapes of its tensors."""

    def __init__(self) -> None:
        self._known: OrderedDict[_Shapes, int] = OrderedDict()

    def knows(self, batch: Batch) -> bool:
        return _shapes(batch) in self._known

    def note(self, batch: Batch, size: int) -> None:
        self._known[_shapes(batch)] = size
        if len(self._known) > _MOST_SHAPES_REMEMBERED:
            self._known.popitem(last=False)

    def bound(self, batch: Batch) -> int | None:
        """From similar batches, if there were any. Attention grows as the square of the length."""
        shapes = _shapes(batch)
        if shapes in self._known:
            return self._known[shapes]
        bounds = [
            math.ceil(size * max(map(_growth, known, shapes)) ** 2)
            for known, size in self._known.items()
            if list(map(len, known)) == list(map(len, shapes))
        ]
        return min(bounds, default=None)


def _shapes(batch: Batch) -> _Shapes:
    return tuple(tuple(tensor.shape[1:]) for tensor in tensors(batch))


def _growth(before: tuple[int, ...], now: tuple[int, ...]) -> float:
    return math.prod(max(1, new / max(1, old)) for old, new in zip(before, now, strict=True))
