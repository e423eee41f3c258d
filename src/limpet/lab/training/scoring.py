"""Accuracy on each task, after each task."""

from collections.abc import Sequence

import torch
from torch import nn

from limpet.lab.benchmarks.examples import Examples
from limpet.lab.benchmarks.heads import ALL_OUTPUTS, restrict
from limpet.lab.methods.divergence import require_finite
from limpet.lab.settings import Settings

Row = list[float | None]

_BATCH_SIZE = 500  # small enough for the cache


def score_tasks(
    model: nn.Module,
    parts: Sequence[Examples],
    heads: Sequence[slice],
    trained: int,
    settings: Settings,
) -> Row:
    """One row of the accuracy matrix, after training the task numbered `trained` (from 0).

    The task just trained, and at the end every task, is scored in full whatever
    `interim_examples` says: final accuracy and forgetting rest on those cells alone.
    """
    row: Row = [None] * len(parts)
    for task in range(len(parts) if settings.score_unseen else trained + 1):
        in_full = trained in (task, len(parts) - 1)
        limit = None if in_full else settings.interim_examples
        row[task] = accuracy(model, parts[task], heads[task], limit)
    return row


def score_untrained(
    model: nn.Module, parts: Sequence[Examples], heads: Sequence[slice], settings: Settings
) -> Row:
    """On the examples on which each task is scored before its turn. It moves no random stream."""
    device = parts[0].labels.device
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        return [
            accuracy(model, part, head, settings.interim_examples)
            for part, head in zip(parts, heads, strict=True)
        ]


@torch.no_grad()
def accuracy(
    model: nn.Module, examples: Examples, head: slice = ALL_OUTPUTS, limit: int | None = None
) -> float:
    """Percent of the first `limit` examples whose label has the largest of the head's outputs."""
    model.eval()
    count = min(len(examples), limit or len(examples))
    size = examples.at_once(_BATCH_SIZE)
    spans = (slice(first, min(first + size, count)) for first in range(0, count, size))
    outputs = torch.cat([model(examples.take(rows)[0]) for rows in spans])
    require_finite([outputs], "outputs")
    outputs, labels = restrict(outputs, examples.labels[:count], head)
    return 100 * int((outputs.argmax(1) == labels).sum()) / count
