"""A labelled data set, as it was stored."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from limpet.lab.data.lazy import Inputs, LazyInputs


@dataclass(frozen=True)
class Dataset:
    """Labels run from 0 to `classes` − 1. A network sees `(inputs − centre) / scale`."""

    train_inputs: Inputs
    train_labels: NDArray[np.integer[Any]]
    test_inputs: Inputs
    test_labels: NDArray[np.integer[Any]]
    classes: int
    centre: float | NDArray[np.float32] = 0.0
    scale: float | NDArray[np.float32] = 1.0
    names: tuple[int | str, ...] | None = None
    """What the source calls each class, where that is not its number here."""
    holds_features: bool = False
    """Whether the inputs have passed through a frozen backbone already."""

    def scaled(self, inputs: Inputs, seed: int = 0) -> NDArray[np.float32]:
        """A copy of some of the inputs, as a network sees them."""
        values = inputs.read(seed) if isinstance(inputs, LazyInputs) else inputs.astype(np.float32)
        values -= self.centre
        values /= self.scale
        return values
