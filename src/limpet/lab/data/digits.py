"""scikit-learn's bundled 8×8 digits."""

from functools import cache

import numpy as np

from limpet.lab.data.dataset import Dataset


@cache
def load_digits() -> Dataset:
    from sklearn import datasets  # takes a second, which the other data sets need not pay

    inputs, labels = datasets.load_digits(return_X_y=True)
    # The set comes unsplit. Every seed is tested on the same fifth of it.
    tested = np.random.RandomState(0).permutation(len(labels)) < len(labels) // 5
    return Dataset(
        inputs[~tested], labels[~tested], inputs[tested], labels[tested], classes=10, scale=16.0
    )
