"""Families with a Fisher in closed form, which only a returned distribution can have."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from limpet.data.predictions import Prediction
from limpet.errors import BadValueError
from limpet.likelihoods.base import Distribution, require_finite, require_targets
from limpet.likelihoods.elementwise import Elementwise, read_targets
from limpet.likelihoods.masks import read_mask
from limpet.support.precision import widen


class Counts(Elementwise):
    """The outputs are the rates of Poisson distributions, whose Fisher is 1 / rate."""

    def __init__(self, prediction: Prediction) -> None:
        super().__init__(prediction)
        if self._targets is not None and (self._targets < 0).any():
            raise BadValueError(
                "A target is out of range: Poisson needs counts. To leave targets out, return "
                "(outputs, targets, mask) from `forward=`."
            )

    def _deviation(self) -> Tensor:
        return self._values.rsqrt().where(self._values > 0, 0)

    def _draw(self, generator: torch.Generator) -> Tensor:
        return self._score(torch.poisson(self._values.cpu(), generator).to(self._values))

    def _score(self, targets: Tensor) -> Tensor:
        return targets / self._values.where(targets > 0, 1) - 1

    def _losses(self, values: Tensor, targets: Tensor) -> Tensor:
        return values - targets * values.where(targets > 0, 1).log()

    def _divergences(self, then: Tensor, now: Tensor) -> Tensor:
        return now - then + then * (then.where(then > 0, 1) / now.where(then > 0, 1)).log()


class Normals(Distribution):
    """The outputs' last axis holds a mean and a deviation σ, whose Fisher is (1, 2) / σ²."""

    def __init__(self, prediction: Prediction) -> None:
        self.prediction = prediction
        shape = self.outputs.shape[:-1]
        self.counted, self.weights = read_mask(prediction, shape[1:])
        self._mean, self._deviation = self._arrange(self.outputs.detach())
        require_finite(self._mean + self._deviation.log(), self.counted, "means or deviations")
        self._targets = read_targets(
            replace(prediction, outputs=self.outputs[..., 0]), self.counted
        )

    def _arrange(self, outputs: Tensor) -> tuple[Tensor, ...]:
        pairs = widen(outputs).reshape(*self.counted.shape, 2)
        return pairs.where(self.counted.unsqueeze(-1), 1).unbind(-1)

    def _restore(self, mean: Tensor, deviation: Tensor, power: float = 0.5) -> Tensor:
        parts = [self._weighted(part, power) for part in (mean, deviation)]
        return torch.stack(parts, dim=-1).reshape(self.outputs.shape)

    @property
    def exact_passes(self) -> int:
        return 2 * len(self._counted_positions)

    def exact(self) -> Iterator[Tensor]:
        zero = torch.zeros_like(self._mean)
        for position in self._counted_positions:
            precision = zero.clone()
            precision[:, position] = 1 / self._deviation[:, position]
            yield self._restore(precision, zero)
            yield self._restore(zero, precision * 2**0.5)

    def sample(self, generator: torch.Generator) -> Tensor:
        return self._score(torch.special.ndtri(self._uniform(generator)).to(self._mean))

    def empirical(self) -> Tensor:
        return self._score((require_targets(self._targets) - self._mean) / self._deviation)

    def _score(self, standard: Tensor) -> Tensor:
        return self._restore(standard / self._deviation, (standard.square() - 1) / self._deviation)

    def loss(self) -> Tensor:
        mean, deviation = self._arrange(self.outputs)
        standard = (require_targets(self._targets) - mean) / deviation
        return self._weighted(standard.square() / 2 + deviation.log()).sum()

    def counted_outputs(self) -> Tensor:
        return self._restore(self._mean, self._deviation, power=1)

    def divergence(self, then: Self) -> Tensor:  # type: ignore[override]
        mean, deviation = self._arrange(self.outputs)
        shift, log_ratio = (then._mean - mean) / deviation, 2 * (then._deviation / deviation).log()
        return self._weighted((shift.square() + (log_ratio.expm1() - log_ratio)) / 2)
