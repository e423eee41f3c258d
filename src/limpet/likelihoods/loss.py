"""A training loss in the place of a likelihood."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from limpet.data.predictions import Prediction
from limpet.errors import UnsupportedError
from limpet.likelihoods.base import Distribution, Likelihood, require_finite
from limpet.likelihoods.masks import read_mask
from limpet.support.precision import widen


@dataclass(frozen=True)
class Loss(Likelihood):
    """Outputs are each example's own loss, and the curvature is the mean over x of `(∇ loss)²`.

    For losses that are no likelihood of simple outputs: a detector's, CTC, smooth L1. Several
    losses of one example are added up. There is nothing to draw labels from, so it takes the kind
    `"empirical"`, and no targets.

    Example:
        >>> def losses(model, batch):
        ...     x, y = batch
        ...     return torch.nn.functional.smooth_l1_loss(model(x), y, reduction="none"), None
        >>> batches = [(torch.randn(8, 4), torch.randn(8, 2))]
        >>> fisher = limpet.importance(
        ...     torch.nn.Linear(4, 2), batches, limpet.DiagonalFisher("empirical"),
        ...     likelihood=limpet.Loss(), forward=losses,
        ... )

    Reference: Kunstner, Balles and Hennig, "Limitations of the empirical Fisher approximation for
    natural gradient descent", 2019.
    """

    def bind(self, prediction: Prediction) -> Distribution:
        return _Losses(prediction)


def _no_distribution(need: str) -> UnsupportedError:
    return UnsupportedError(
        f'{need}, and Loss() gives only losses. Use the kind "empirical", as in '
        'limpet.DiagonalFisher("empirical"), or return the predictions and name their likelihood.'
    )


_NO_LABELS = 'The kinds "exact" and "sample" need a distribution to take labels from'


class _Losses(Distribution):
    kinds = ("empirical",)

    def __init__(self, prediction: Prediction) -> None:
        self.prediction = prediction
        self.counted, self.weights = read_mask(prediction, self.outputs.shape[1:])
        self._losses = widen(self.outputs).reshape(self.counted.shape)
        require_finite(self._losses, self.counted, "losses")

    @property
    def exact_passes(self) -> int:
        raise _no_distribution(_NO_LABELS)

    def exact(self) -> Iterator[Tensor]:
        raise _no_distribution(_NO_LABELS)

    def sample(self, generator: torch.Generator) -> Tensor:
        raise _no_distribution(_NO_LABELS)

    def empirical(self) -> Tensor:
        return self._weighted(torch.full_like(self._losses, -1), 0.5).reshape(self.outputs.shape)

    def loss(self) -> Tensor:
        return self._weighted(self._losses).sum()

    def counted_outputs(self) -> Tensor:
        raise _no_distribution("This estimator needs the model's outputs")

    def divergence(self, then: Distribution) -> Tensor:
        raise UnsupportedError(
            "Drift is a divergence between predictions, and Loss() gives only losses. Return the "
            "predictions from `forward=`, and name their likelihood."
        )
