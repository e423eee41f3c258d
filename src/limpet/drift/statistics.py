"""Divergences of single predictions, and their mean with its standard error."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

_BEYOND_CHANCE = 4.0


class Estimate(NamedTuple):
    """A drift in nats a prediction, its standard error over examples, and how many it is over."""

    mean: float
    error: float
    predictions: float


@dataclass(frozen=True)
class Divergences:
    """Of one forward pass, on its device. Each tensor has a row for each prediction."""

    examples: int
    example: Tensor
    """Which example of the pass the prediction belongs to."""
    weight: Tensor
    kl: Tensor
    """Times the weight, and with the graph of the outputs."""
    unseen: Tensor | None = None
    """The model's probability that the kept outcomes do not account for. Its mean is zero."""
    variance: Tensor | None = None
    """Of `unseen`, if the outcomes that were not kept moved as the kept ones did."""
    details: dict[str, Tensor] = field(default_factory=dict)
    """For a report: see `Outcomes.compare`."""

    def by_example(self) -> Tensor:
        """(examples, 4): the sums of the weight, the divergence, `unseen` and its variance."""
        kl = self.kl.detach()
        columns = (self.weight, kl, self.unseen, self.variance)
        rows = torch.stack([torch.zeros_like(kl) if c is None else c.to(kl) for c in columns], 1)
        return rows.new_zeros(self.examples, 4).index_add_(0, self.example, rows)


def is_noise(sums: Tensor) -> Tensor:
    """Whether to subtract `unseen`, a control variate that removes the noise of a small drift.

    If it is more than noise, probability has gone to outcomes that were too rare to be drawn, and
    that is part of the divergence.
    """
    _, _, unseen, variance = sums.sum(0)
    return unseen.abs() <= _BEYOND_CHANCE * variance.sqrt()


def corrected(sums: Tensor) -> Tensor:
    """Each example's summed divergence, from the rows of `by_example`."""
    return sums[:, 1] - sums[:, 2] * is_noise(sums)


def estimate(sums: Tensor) -> Estimate:
    """The ratio of two sums over examples, with its standard error by the delta method."""
    sums = sums[sums[:, 0] > 0].double()
    if not len(sums):
        return Estimate(0.0, 0.0, 0.0)
    weights, totals, count = sums[:, 0], corrected(sums), len(sums)
    mean = totals.sum() / weights.sum()
    spread = (totals - mean * weights).square().sum() * count / max(count - 1, 1)
    error = spread.sqrt() / weights.sum() if count > 1 else mean.abs()
    return Estimate(float(mean.clamp_min(0)), float(error), float(weights.sum()))
