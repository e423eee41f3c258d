"""Gradients of consecutive groups of examples, whatever size the loader's batches have."""

from collections.abc import Iterator

from torch import Tensor

from limpet.data.batches import take
from limpet.gradients.engine import only_rows
from limpet.gradients.runs import Runs
from limpet.task import Task


def group_gradients(task: Task, group_size: int) -> Iterator[tuple[dict[str, Tensor], int]]:
    """Each group's summed gradient of the log-likelihood, and its size. The last may be short."""
    total: dict[str, Tensor] = {}
    filled = 0

    def add(name: str, gradient: Tensor) -> None:
        total[name] = total[name] + gradient if name in total else gradient

    with Runs(task) as runs:
        for batch, examples in task.batches():
            whole = runs.run(batch) if task.is_whole(batch) else None
            start = 0
            while start < examples:
                size = min(examples - start, group_size - filled)
                piece = slice(start, start + size)
                run = whole or runs.run(take(batch, piece))
                vector = run.distribution.empirical()
                run.gradients(
                    only_rows(vector, batch.rows[piece]) if whole else vector, task.parameters, add
                )
                del run, vector  # before the next forward pass
                start, filled = start + size, filled + size
                if filled == group_size:
                    yield total, filled
                    total, filled = {}, 0
            del whole
    task.require_counted_targets()
    if filled:
        yield total, filled
