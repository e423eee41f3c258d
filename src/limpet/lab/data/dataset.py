"""A labelled data set, as it was stored."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Dataset:
    """Labels run from 0 to `classes` − 1. A network sees `(inputs − centre) / scale`."""

    train_inputs: NDArray[Any]
    train_labels: NDArray[np.integer[Any]]
    test_inputs: NDArray[Any]
    test_labels: NDArray[np.integer[Any]]
    classes: int
    centre: float | NDArray[np.float32] = 0.0
    scale: float | NDArray[np.float32] = 1.0
    names: tuple[int | str, ...] | None = None
    """What the source calls each class, where that is not its number here."""
