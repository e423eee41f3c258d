"""What every likelihood offers to the estimators."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from limpet.data.predictions import Prediction
from limpet.errors import BadValueError, NotFiniteError, UnsupportedError


class Distribution(ABC):
    """The model's predictive distribution for one batch.

    A *position* is one thing predicted for an example: a token, a pixel or an output. Vectors have
    the outputs' shape, are at least float32, and are zero at positions that do not count. A
    position's weight multiplies its curvature, so vectors carry the weight's square root.

    Example:
        >>> coin = limpet.Categorical().bind(limpet.extend.Prediction(torch.zeros(1, 2)))
        >>> sum(vector.T @ vector for vector in coin.exact())  # diag(p) − p pᵀ
        tensor([[ 0.2500, -0.2500],
                [-0.2500,  0.2500]])
    """

    prediction: Prediction
    counted: Tensor
    """(examples, positions), false where a target is ignored or masked."""
    weights: Tensor | None = None
    """(examples, positions), if the mask holds other values than 0 and 1."""
    event_size: int = 1
    """How many positions make one prediction, as the dimensions of an action do."""
    kinds: tuple[str, ...] = ("exact", "sample", "empirical")
    """Those that it can give, the one closest to the true Fisher first."""

    @property
    def outputs(self) -> Tensor:
        return self.prediction.outputs

    @property
    @abstractmethod
    def exact_passes(self) -> int:
        """How many vectors `exact` yields."""

    @abstractmethod
    def exact(self) -> Iterator[Tensor]:
        """Vectors whose outer products sum to the Fisher of each example's outputs."""

    @abstractmethod
    def sample(self, generator: torch.Generator) -> Tensor:
        """The gradient of log p(y | x) with respect to the outputs, y drawn from the model."""

    @abstractmethod
    def empirical(self) -> Tensor:
        """The same gradient at the true targets."""

    @abstractmethod
    def loss(self) -> Tensor:
        """The sum over the examples of −log p(y | x), up to a constant, with its graph."""

    @abstractmethod
    def counted_outputs(self) -> Tensor:
        """The outputs themselves, as a vector."""

    def divergence(self, then: "Distribution") -> Tensor:
        """KL(then ‖ self), weighted, as (examples, positions), with the graph of these outputs.

        `then` is what the same likelihood made of earlier outputs for the same batch.
        """
        raise UnsupportedError(f"{type(self).__name__} must define `divergence` to measure drift.")

    @property
    def position_weights(self) -> Tensor:
        """(examples, positions), zero where a position does not count."""
        return self.counted if self.weights is None else self.weights.where(self.counted, 0)

    @property
    def predictions(self) -> float:
        """How many count, by weight: what a sum of divergences is divided by."""
        return float(self.position_weights.sum()) / self.event_size

    def _weighted(self, values: Tensor, power: float = 1) -> Tensor:
        """Values of (examples, positions), times a power of their weights."""
        values = values if self.weights is None else values * self.weights**power
        return values.where(self.counted, 0)

    @cached_property
    def _counted_positions(self) -> list[int]:
        return self.counted.any(0).nonzero().flatten().tolist()

    def _uniform(self, generator: torch.Generator) -> Tensor:
        # Drawn in sequence on the CPU, so that neither batch size nor device changes the draws.
        draws = torch.rand(
            self.counted.shape, generator=generator, dtype=torch.float64, device="cpu"
        )
        return draws.clamp_(2**-24, 1 - 2**-24)


class Likelihood(ABC):
    """Turns a model's outputs into a distribution.

    Example:
        >>> class Tempered(Likelihood):
        ...     def bind(self, prediction):
        ...         halved = limpet.extend.Prediction(prediction.outputs / 2, prediction.targets)
        ...         return limpet.Categorical().bind(halved)
        >>> prediction = limpet.extend.Prediction(torch.tensor([[1.0, 3.0]]), torch.tensor([1]))
        >>> Tempered().bind(prediction).loss()  # log(1 + 1/e)
        tensor(0.3133)
    """

    @abstractmethod
    def bind(self, prediction: Prediction) -> Distribution:
        """Check one batch's outputs and targets, and return their distribution."""


def require_targets(targets: Tensor | None) -> Tensor:
    if targets is None:
        raise BadValueError(
            "This estimator needs the true labels, but the batches hold none. Pass (x, y) batches, "
            'or use the kind "exact" or "sample", which need no labels.'
        )
    return targets


def require_finite(values: Tensor, counted: Tensor, role: str) -> None:
    if not (values.isfinite() | ~counted).all():
        raise NotFiniteError(
            f"The {role} hold NaN or infinity. Check the data, and whether training diverged."
        )
