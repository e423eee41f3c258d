"""Gradients of consecutive groups of examples, whatever size the loader's batches have."""

from collections.abc import Iterator

from torch import Tensor

from limpet.data.batches import Batch, take
from limpet.gradients.backward import send_backward
from limpet.gradients.graph import Graph
from limpet.task import Task


def group_gradients(task: Task, group_size: int) -> Iterator[tuple[dict[str, Tensor], int]]:
    """Each group's summed gradient of the log-likelihood, and its size. The last may be short."""
    total: dict[str, Tensor] = {}
    filled = 0
    for batch, examples in task.batches():
        start = 0
        while start < examples:
            size = min(examples - start, group_size - filled)
            for name, gradient in _gradients(task, take(batch, slice(start, start + size))):
                total[name] = total[name] + gradient if name in total else gradient
            start, filled = start + size, filled + size
            task.progress.advance(size)
            if filled == group_size:
                yield total, filled
                total, filled = {}, 0
    task.require_counted_targets()
    if filled:
        yield total, filled


def _gradients(task: Task, piece: Batch) -> list[tuple[str, Tensor]]:
    distribution = task.distribution(piece)
    parameters, graph = task.parameters, Graph(distribution.outputs)
    graph.refuse_hidden_parameters()
    gradients = send_backward(
        distribution.outputs,
        distribution.empirical(),
        list(parameters.values()),
        rescale=graph.has_float16(),
    )
    return [(name, g) for name, g in zip(parameters, gradients, strict=True) if g is not None]
