"""A task's examples as training reads them: from the device, or a batch at a time from a store."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from limpet.lab.data.dataset import Dataset
from limpet.lab.data.lazy import LazyInputs

Batch = tuple[Tensor, Tensor]

_STREAMED_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Stream:
    """Stands for a tensor of inputs that may not fit in memory. Indexing reads.

    Where the data is augmented at random, listed rows get a new draw each time, as training wants.
    A slice always gets the same, so that scores and curvature can be repeated.
    """

    inputs: LazyInputs
    dataset: Dataset
    device: torch.device
    draws: np.random.Generator

    @property
    def shape(self) -> tuple[int, ...]:
        return self.inputs.shape

    def __getitem__(self, rows: Tensor | slice) -> Tensor:
        if isinstance(rows, slice):
            chosen, seed = self.inputs[rows], rows.start or 0
        else:
            chosen, seed = self.inputs[rows.cpu().numpy()], int(self.draws.integers(2**32))
        return torch.from_numpy(self.dataset.scaled(chosen, seed)).to(self.device)


@dataclass(frozen=True)
class Examples:
    """Inputs and labels on the device. Read the inputs only through `take` and `batches`.

    Permuted tasks share one copy of the inputs, and apply their `pixel_order` when they are read.
    """

    inputs: Tensor | Stream
    labels: Tensor
    pixel_order: Tensor | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def nbytes(self) -> int:
        """As a replay buffer would hold them."""
        size = self.inputs.element_size() if isinstance(self.inputs, Tensor) else 4
        return size * math.prod(self.inputs.shape) + self.labels.nbytes

    def take(self, rows: Tensor | slice) -> Batch:
        if isinstance(self.inputs, Tensor) and isinstance(rows, Tensor):
            rows = rows.to(self.labels.device)  # `index_select` is faster than indexing
            inputs, labels = self.inputs.index_select(0, rows), self.labels.index_select(0, rows)
        else:
            inputs, labels = self.inputs[rows], self.labels[rows]
        if self.pixel_order is not None:
            inputs = inputs.flatten(1).index_select(1, self.pixel_order).view(inputs.shape)
        return inputs, labels

    def first(self, count: int) -> "Examples":
        inputs = self.inputs
        if isinstance(inputs, Stream):
            return replace(
                self,
                inputs=replace(inputs, inputs=inputs.inputs[:count]),
                labels=self.labels[:count],
            )
        return replace(self, inputs=inputs[:count], labels=self.labels[:count])

    def for_many_passes(self) -> "Examples":
        """The same examples, with their permutation applied once if they are in memory."""
        if isinstance(self.inputs, Stream):
            return self
        return replace(self, inputs=self.take(slice(None))[0], pixel_order=None)

    def at_once(self, wanted: int) -> int:
        """How many of `wanted` examples to read together: fewer if large ones are streamed."""
        if isinstance(self.inputs, Tensor):
            return wanted
        return max(1, min(wanted, _STREAMED_BYTES // (4 * math.prod(self.inputs.shape[1:]))))

    def batches(self, size: int, most: int | None = None) -> Iterable[Batch]:
        """The examples in order, at most `size` at a time. It can be gone through again."""
        batches = _Batches(self, self.at_once(size), min(len(self), most or len(self)))
        return batches if isinstance(self.inputs, Stream) else list(batches)


@dataclass(frozen=True)
class _Batches:
    examples: Examples
    size: int
    count: int

    def __iter__(self) -> Iterator[Batch]:
        for first in range(0, self.count, self.size):
            yield self.examples.take(slice(first, min(first + self.size, self.count)))
