"""Endless streams of training batches."""

from collections.abc import Iterator, Sequence

import torch

from limpet.lab.benchmarks.tasks import Batch, Examples

_MIXED_EXAMPLES = 4096


def shuffled(
    data: Batch, batch_size: int, generator: torch.Generator, *, never_alone: bool = False
) -> Iterator[Batch]:
    """Epoch after epoch, each in a new order and ending in a short batch if need be.

    With `never_alone`, for batch norm, a last batch of one example gets the epoch's first too.
    """
    inputs, labels = data
    while True:
        order = torch.randperm(len(labels), generator=generator).to(labels.device)
        if never_alone and len(labels) % batch_size == 1:
            order = torch.cat([order, order[:1]])
        # A batch at a time stays in the cache: four times faster than gathering a whole epoch.
        for rows, targets in zip(
            order.split(batch_size), labels[order].split(batch_size), strict=True
        ):
            yield inputs.index_select(0, rows), targets


def mixed(
    parts: Sequence[Examples], batch_size: int, generator: torch.Generator
) -> Iterator[Batch]:
    """Examples drawn evenly from several tasks, with replacement; no task is copied whole."""
    batches = max(1, _MIXED_EXAMPLES // batch_size)
    share = -(-batches * batch_size // len(parts))
    while True:
        draws = [
            part.take(torch.randint(len(part), (share,), generator=generator)) for part in parts
        ]
        inputs, labels = zip(*draws, strict=True)
        pool = shuffled((torch.cat(inputs), torch.cat(labels)), batch_size, generator)
        for _ in range(batches):
            yield next(pool)
