"""A uniform subset of a stream of batches, drawn in one pass and in constant memory."""

from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor

from limpet.data.batches import Batch, Whole, can_join, count_examples, join, take
from limpet.distributed.processes import Processes


class Reservoir:
    """Gives each example a random key and keeps those with the smallest keys.

    That is a uniform draw without replacement, however the stream is sorted or cut into batches.
    An uncut batch stays as long as one of its examples does. With `by_batch`, its examples share
    one key, so that few such batches are kept, and the last of them may take the count past `size`.
    """

    def __init__(self, size: int, generator: torch.Generator, *, by_batch: bool = False) -> None:
        self._by_batch = by_batch
        self._size = size
        self._generator = generator
        self._pieces: list[tuple[Tensor, Batch]] = []
        self._count = 0
        self._largest_key = 1.0
        self._largest_batch = 0

    def offer(self, batch: Batch) -> None:
        count = count_examples(batch)
        self._largest_batch = max(self._largest_batch, count)
        keys = torch.rand(count, generator=self._generator, dtype=torch.float64, device="cpu")
        shared = self._by_batch and isinstance(batch, Whole)
        self._keep(keys[:1].expand(count) if shared else keys, batch)
        if self._count > 2 * self._size:
            self._prune()

    def batches(self, processes: Processes) -> list[Batch]:
        """This process's part of the subset, in order, in batches no larger than the stream's."""
        self._prune()
        shards = processes.gather([key for keys, _ in self._pieces for key in keys.tolist()])
        if len(all_keys := sorted(chain(*shards))) > self._size:
            self._keep_up_to(all_keys[self._size - 1])
        runs: list[list[Batch]] = []
        free = 0
        for keys, piece in self._pieces:
            if len(keys) > free or not can_join(runs[-1][0], piece):
                runs.append([])
                free = self._largest_batch
            runs[-1].append(piece)
            free -= len(keys)
        return [join(run) if len(run) > 1 else run[0] for run in runs]

    def _keep(self, keys: Tensor, batch: Batch) -> None:
        chosen = (keys <= self._largest_key).nonzero().flatten()
        if len(chosen):
            self._pieces.append((keys[chosen], _choose(batch, chosen)))
            self._count += len(chosen)

    def _prune(self) -> None:
        if self._count > self._size:
            all_keys = torch.cat([keys for keys, _ in self._pieces])
            self._keep_up_to(float(all_keys.kthvalue(self._size).values))

    def _keep_up_to(self, largest_key: float) -> None:
        pieces, self._pieces, self._count = self._pieces, [], 0
        self._largest_key = largest_key
        for keys, piece in pieces:
            self._keep(keys, piece)


def _choose(batch: Batch, examples: Tensor) -> Batch:
    if isinstance(batch, Whole):
        return replace(batch, rows=batch.rows[examples])
    return take(batch, examples)
