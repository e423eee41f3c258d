"""Means over seeds, with their standard errors."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import NamedTuple


class Estimate(NamedTuple):
    mean: float
    error: float | None = None
    """The standard error of the mean. One seed gives none."""
    seeds: int | None = None

    def __str__(self) -> str:
        return f"{self.mean:.2f}" + ("" if self.error is None else f" ± {self.error:.2f}")

    @property
    def half_width(self) -> float:
        """Of the mean's 95% interval, by Student's t. It is infinite with one seed."""
        from scipy.special import stdtrit  # slow to import

        if self.error is None or self.seeds is None:
            return math.inf
        return self.error * float(stdtrit(self.seeds - 1, 0.975))


def estimate(values: Sequence[float]) -> Estimate | None:
    if not values:
        return None
    error = stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
    return Estimate(fmean(values), error, len(values))
