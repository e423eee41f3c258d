"""Inputs that stay where they are until a batch of them is wanted."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Any

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]


class Store(ABC):
    """Numbered examples, and what one pass over all of them has found."""

    fingerprints: list[bytes]
    """A hash of each example."""
    shape: Shape | None = None
    """None for images, which are brought to whatever shape is asked for."""
    dtype: np.dtype[Any] = np.dtype(np.uint8)
    """Images count as uint8, since their values run from 0 to 255."""
    is_augmented = False
    """Whether an example differs from one reading to the next."""

    @abstractmethod
    def image_shapes(self) -> list[Shape]:
        """Those of the images as they are stored, channels first."""

    @abstractmethod
    def read(self, numbers: list[int], shape: Shape, seed: int) -> list[NDArray[Any]]:
        """These examples. `seed` fixes whatever the store draws at random."""


@dataclass(frozen=True)
class LazyInputs:
    """Some of a store's examples. Indexing selects as in an array, and reads nothing."""

    store: Store
    numbers: NDArray[np.intp]
    example_shape: Shape

    @staticmethod
    def all_of(store: Store) -> "LazyInputs":
        return LazyInputs(store, np.arange(len(store.fingerprints)), store.shape or ())

    @property
    def shape(self) -> Shape:
        return len(self), *self.example_shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.store.dtype

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: NDArray[Any] | slice) -> "LazyInputs":
        return replace(self, numbers=self.numbers[rows])

    def read(self, seed: int = 0) -> NDArray[np.float32]:
        examples = self.store.read(self.numbers.tolist(), self.example_shape, seed)
        return np.array(examples, np.float32).reshape(self.shape)


Inputs = NDArray[Any] | LazyInputs


def fingerprint(data: bytes) -> bytes:
    return sha256(data).digest()


def content(inputs: Inputs) -> bytes | memoryview:
    """Bytes that change when the inputs do."""
    if isinstance(inputs, LazyInputs):
        return b"".join(inputs.store.fingerprints[number] for number in inputs.numbers)
    return np.ascontiguousarray(inputs).data
