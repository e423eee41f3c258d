"""What every likelihood offers to the estimators."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from limpet.data.predictions import Prediction


class Distribution(ABC):
    """The model's predictive distribution for one batch.

    A *position* is one thing predicted for an example: a token, a pixel or an output. Vectors have
    the outputs' shape, are at least float32, and are zero at positions that do not count.
    """

    prediction: Prediction
    counted: Tensor
    """(examples, positions), false where a target is ignored or masked."""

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
    """Turns a model's outputs into a distribution."""

    @abstractmethod
    def bind(self, prediction: Prediction) -> Distribution:
        """Check one batch's outputs and targets, and return their distribution."""


def require_targets(targets: Tensor | None) -> Tensor:
    if targets is None:
        raise ValueError(
            "This estimator needs the true labels, but the batches hold none. Pass (x, y) batches, "
            'or use the kind "exact" or "sample", which need no labels.'
        )
    return targets


def squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    """A shape without its axes of length one, so that (N, 1) labels compare equal to (N)."""
    return tuple(size for size in shape if size != 1)


def read_mask(prediction: Prediction, positions: Sequence[int]) -> Tensor:
    """The mask as (examples, positions). It may cover only the leading axes of the positions."""
    outputs, mask = prediction.outputs, prediction.mask
    counted = outputs.new_ones((len(outputs), *positions), dtype=torch.bool)
    if mask is not None:
        shape = (len(outputs), *positions)
        same_axes = mask.ndim == len(shape) and all(
            size in (1, wanted) for size, wanted in zip(mask.shape, shape, strict=True)
        )
        if not same_axes and not _covers_leading_axes(mask.shape[1:], positions):
            raise ValueError(
                f"A mask of shape {tuple(mask.shape)} does not fit outputs of shape "
                f"{tuple(outputs.shape)}. Give one value for each example or each prediction."
            )
        if mask.dtype != torch.bool and ((mask != 0) & (mask != 1)).any():
            raise ValueError("The mask holds values other than 0 and 1. Pass a boolean mask.")
        mask = mask.to(outputs.device, torch.bool)
        if not same_axes:
            counted, mask = (
                counted.view(len(mask), mask[0].numel(), -1),
                mask.reshape(len(mask), -1, 1),
            )
        counted = counted & mask
    return counted.reshape(len(outputs), -1)


def _covers_leading_axes(shape: Sequence[int], positions: Sequence[int]) -> bool:
    """A (1, 4) mask on (4, 4, 4) positions does not: its 4 is meant for a later axis."""
    sizes = squeezed(shape)
    if sizes == squeezed(positions):
        return True
    last = max((axis + 1 for axis, size in enumerate(shape) if size != 1), default=0)
    return tuple(shape[:last]) == tuple(positions[:last])


def require_finite(values: Tensor, counted: Tensor, role: str) -> None:
    if not (values.isfinite() | ~counted).all():
        raise ValueError(
            f"The {role} hold NaN or infinity. Check the data, and whether training diverged."
        )
