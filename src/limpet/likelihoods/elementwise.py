"""Likelihoods under which every output is a prediction of its own."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from limpet.data.predictions import Prediction
from limpet.errors import BadValueError
from limpet.likelihoods.base import Distribution, Likelihood, require_finite, require_targets
from limpet.likelihoods.masks import read_mask, squeezed
from limpet.support.precision import wide_dtype, widen


@dataclass(frozen=True)
class Bernoulli(Likelihood):
    """Each output is the logit of an event of its own: `p(y = 1 | x) = sigmoid(output)`.

    It matches `binary_cross_entropy_with_logits`, summed over an example's outputs. A model that
    ends in a sigmoid gets no second one.

    Example:
        >>> model = torch.nn.Linear(4, 1)
        >>> fisher = limpet.importance(model, [torch.randn(8, 4)], likelihood=limpet.Bernoulli())

    Reference: Martens, "New insights and perspectives on the natural gradient method", 2020.
    """

    def bind(self, prediction: Prediction) -> Distribution:
        # The model, in place, may have scaled its probabilities.
        if prediction.are_probabilities and lie_in_unit_interval(prediction.outputs):
            outputs = widen(prediction.outputs)
            logits = outputs.logit(torch.finfo(outputs.dtype).eps)
            prediction = replace(prediction, outputs=logits, are_probabilities=False)
        return Events(prediction)


@dataclass(frozen=True)
class Gaussian(Likelihood):
    """Each output is the mean of a unit-variance normal: `−log p(y | x) = ½ ‖y − outputs‖² + c`.

    Example:
        >>> model = torch.nn.Linear(4, 3)
        >>> fisher = limpet.importance(model, [torch.randn(8, 4)], likelihood=limpet.Gaussian())

    Reference: Martens, "New insights and perspectives on the natural gradient method", 2020.
    """

    def bind(self, prediction: Prediction) -> Distribution:
        return _UnitNormals(prediction)


def read_targets(prediction: Prediction, counted: Tensor) -> Tensor | None:
    """One for each output, as (examples, positions)."""
    outputs, targets = prediction.outputs, prediction.targets
    if targets is None:
        return None
    if squeezed(targets.shape[1:]) != squeezed(outputs.shape[1:]):
        raise BadValueError(
            f"Targets of shape {tuple(targets.shape)} do not fit outputs of shape "
            f"{tuple(outputs.shape)}. This likelihood needs one target for each output."
        )
    targets = targets.detach().to(outputs.device, wide_dtype(outputs)).reshape(counted.shape)
    require_finite(targets, counted, "targets")
    return targets.where(counted, 0)


class Elementwise(Distribution):
    """Works on outputs arranged as (examples, positions)."""

    def __init__(self, prediction: Prediction) -> None:
        self.prediction = prediction
        self.counted, self.weights = read_mask(prediction, self.outputs.shape[1:])
        self._values = self._arrange(self.outputs.detach())
        require_finite(self._values, self.counted, "outputs")
        self._targets = read_targets(prediction, self.counted)

    @abstractmethod
    def _deviation(self) -> Tensor:
        """The square root of each output's Fisher."""

    @abstractmethod
    def _draw(self, generator: torch.Generator) -> Tensor:
        """The score at targets drawn from the model."""

    @abstractmethod
    def _score(self, targets: Tensor) -> Tensor: ...

    @abstractmethod
    def _losses(self, values: Tensor, targets: Tensor) -> Tensor: ...

    @abstractmethod
    def _divergences(self, then: Tensor, now: Tensor) -> Tensor: ...

    def _arrange(self, values: Tensor) -> Tensor:
        return widen(values).reshape(self.counted.shape).where(self.counted, 0)

    def _restore(self, vector: Tensor, power: float = 0.5) -> Tensor:
        return self._weighted(vector, power).reshape(self.outputs.shape)

    @property
    def exact_passes(self) -> int:
        return len(self._counted_positions)

    def exact(self) -> Iterator[Tensor]:
        deviation = self._deviation()
        for position in self._counted_positions:
            vector = torch.zeros_like(deviation)
            vector[:, position] = deviation[:, position]
            yield self._restore(vector)

    def sample(self, generator: torch.Generator) -> Tensor:
        return self._restore(self._draw(generator))

    def empirical(self) -> Tensor:
        return self._restore(self._score(require_targets(self._targets)))

    def loss(self) -> Tensor:
        losses = self._losses(self._arrange(self.outputs), require_targets(self._targets))
        return self._weighted(losses).sum()

    def counted_outputs(self) -> Tensor:
        return self._restore(self._values, power=1)

    def divergence(self, then: Self) -> Tensor:  # type: ignore[override]
        return self._weighted(self._divergences(then._values, self._arrange(self.outputs)))


def lie_in_unit_interval(values: Tensor) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


class Events(Elementwise):
    """The outputs are the logits of Bernoulli distributions."""

    def __init__(self, prediction: Prediction) -> None:
        super().__init__(prediction)
        if self._targets is not None and ((self._targets < 0) | (self._targets > 1)).any():
            raise BadValueError(
                "A target is out of range: Bernoulli needs them between 0 and 1. To leave "
                "targets out, return (outputs, targets, mask) from `forward=`."
            )

    def _deviation(self) -> Tensor:
        return ((F.logsigmoid(self._values) + F.logsigmoid(-self._values)) / 2).exp()

    def _draw(self, generator: torch.Generator) -> Tensor:
        uniform = self._uniform(generator).to(self._values)
        return self._score((uniform < self._values.sigmoid()).to(uniform.dtype))

    def _score(self, targets: Tensor) -> Tensor:
        # y − sigmoid(z), written so that it does not cancel on a confident model.
        return targets * (-self._values).sigmoid() - (1 - targets) * self._values.sigmoid()

    def _losses(self, values: Tensor, targets: Tensor) -> Tensor:
        # Mirrored to negative logits, where the second derivative does not cancel.
        positive = values > 0
        mirrored, targets = (
            (-values).where(positive, values),
            (1 - targets).where(positive, targets),
        )
        return mirrored.exp().log1p() - targets * mirrored

    def _divergences(self, then: Tensor, now: Tensor) -> Tensor:
        happens = then.sigmoid() * (F.logsigmoid(then) - F.logsigmoid(now))
        return happens + (-then).sigmoid() * (F.logsigmoid(-then) - F.logsigmoid(-now))


class _UnitNormals(Elementwise):
    def _deviation(self) -> Tensor:
        return torch.ones_like(self._values)

    def _draw(self, generator: torch.Generator) -> Tensor:
        return torch.special.ndtri(self._uniform(generator).to(self._values))

    def _score(self, targets: Tensor) -> Tensor:
        return targets - self._values

    def _losses(self, values: Tensor, targets: Tensor) -> Tensor:
        return (values - targets).square() / 2

    def _divergences(self, then: Tensor, now: Tensor) -> Tensor:
        return self._losses(now, then)
