"""Endless streams of training batches."""

from collections.abc import Iterator, Sequence

import torch

from limpet.lab.benchmarks.examples import Batch, Examples

_MIXED_EXAMPLES = 4096


def shuffled(
    examples: Examples, batch_size: int, generator: torch.Generator, *, never_alone: bool = False
) -> Iterator[Batch]:
    """Epoch after epoch, each in a new order and ending in a short batch if need be.

    With `never_alone`, for batch norm, a last batch of one example gets the epoch's first too.
    """
    while True:
        order = torch.randperm(len(examples), generator=generator).to(examples.labels.device)
        if never_alone and len(examples) % batch_size == 1:
            order = torch.cat([order, order[:1]])
        # A batch at a time stays in the cache: four times faster than gathering a whole epoch.
        yield from map(examples.take, order.split(batch_size))


def mixed(
    parts: Sequence[Examples], batch_size: int, generator: torch.Generator
) -> Iterator[Batch]:
    """Examples drawn evenly from several tasks, with replacement; no task is copied whole."""
    batches = max(1, parts[0].at_once(_MIXED_EXAMPLES) // batch_size)
    share = -(-batches * batch_size // len(parts))
    while True:
        draws = [
            part.take(torch.randint(len(part), (share,), generator=generator)) for part in parts
        ]
        inputs, labels = zip(*draws, strict=True)
        pool = shuffled(Examples(torch.cat(inputs), torch.cat(labels)), batch_size, generator)
        for _ in range(batches):
            yield next(pool)
