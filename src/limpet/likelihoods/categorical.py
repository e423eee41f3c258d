"""The softmax likelihood."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from limpet.data.predictions import Prediction
from limpet.likelihoods.base import (
    Distribution,
    Likelihood,
    read_mask,
    require_finite,
    require_targets,
    squeezed,
)
from limpet.support.precision import widen

# Stands in for log 0, so that classes masked with −inf give zeros and not NaN.
_LOG_ZERO = -1e4


@dataclass(frozen=True)
class Categorical(Likelihood):
    """Outputs are logits (or log-probabilities) of mutually exclusive classes.

    `p(y | x) = softmax(outputs)[y]`, for each example, token or pixel. Targets are class indices,
    or class probabilities in the outputs' shape.

    Args:
        dim: The class axis. `None` reads it from the shapes of outputs and targets, and raises an
            error where they leave a doubt.
        ignore_index: A target that marks a position as not counting.

    Example:
        >>> model = torch.nn.Conv2d(3, 5, 1)  # five classes for each pixel
        >>> batches = [torch.randn(2, 3, 4, 4)]
        >>> fisher = limpet.importance(model, batches, likelihood=limpet.Categorical(dim=1))

    Reference: Martens, "New insights and perspectives on the natural gradient method", 2020.
    """

    dim: int | None = None
    ignore_index: int = -100

    def __post_init__(self) -> None:
        if not isinstance(self.dim, int | None) or not isinstance(self.ignore_index, int):
            raise TypeError(f"`dim` and `ignore_index` must be whole numbers, but got {self}.")

    def bind(self, prediction: Prediction) -> Distribution:
        shape = tuple(prediction.outputs.shape)
        axis = self._class_axis(prediction) if squeezed(shape[1:]) else None
        if axis is None or shape[axis] < 2:
            raise ValueError(
                f"Outputs of shape {shape} hold a single logit, and a softmax over one class is "
                "constant. Pass `likelihood=limpet.Bernoulli()` for a binary logit or "
                "`limpet.Gaussian()` for regression. If these are losses, pass a `forward=` that "
                "returns the logits."
            )
        return _Softmax(prediction, axis, self.ignore_index)

    def _class_axis(self, prediction: Prediction) -> int:
        shape, targets = tuple(prediction.outputs.shape), prediction.targets
        if self.dim is not None:
            if not 0 < abs(self.dim) < len(shape):
                raise ValueError(
                    f"`dim={self.dim}` is not a class axis of outputs of shape {shape}. "
                    "Axis 0 holds the examples; name one of the others."
                )
            return self.dim % len(shape)
        if prediction.class_axis is not None:
            return prediction.class_axis
        axes = list(range(1, len(shape)))
        if len(axes) > 1 and targets is not None and targets.shape != shape:
            wanted = squeezed(targets.shape[1:])
            axes = [axis for axis in axes if squeezed(shape[1:axis] + shape[axis + 1 :]) == wanted]
            if not axes:
                raise _misfit(shape, targets)
        if len(axes) > 1:
            axes = [axis for axis in axes if shape[axis] > 1] or axes[:1]
        if len(axes) > 1:
            raise ValueError(
                f"The class axis of outputs of shape {shape} could be any of {axes}. Declare it: "
                "`likelihood=limpet.Categorical(dim=1)` for channels, `dim=-1` for tokens."
            )
        return axes[0]


def _misfit(shape: tuple[int, ...], targets: Tensor) -> ValueError:
    return ValueError(
        f"Targets of shape {tuple(targets.shape)} do not fit outputs of shape {shape}. Give one "
        "class index for each prediction, or choose another `likelihood=`."
    )


class _Softmax(Distribution):
    """Works on logits arranged as (examples, positions, classes)."""

    def __init__(self, prediction: Prediction, axis: int, ignore_index: int) -> None:
        self.prediction = prediction
        self._axis = axis
        self._classes_last = prediction.outputs.movedim(axis, -1).shape
        self._classes = self._classes_last[-1]
        mask = prediction.mask
        if mask is not None and mask.ndim == prediction.outputs.ndim:  # made to broadcast
            mask = mask.squeeze(axis)
        self.counted = read_mask(replace(prediction, mask=mask), self._classes_last[1:-1])
        self._targets = self._read_targets(ignore_index)
        self._logits = self._arrange(self.outputs.detach())
        require_finite(self._logits.amax(-1), self.counted, "outputs")

    def _arrange(self, values: Tensor) -> Tensor:
        return values.movedim(self._axis, -1).reshape(len(values), -1, self._classes)

    def _restore(self, vector: Tensor) -> Tensor:
        vector.masked_fill_(~self.counted.unsqueeze(-1), 0)
        return vector.reshape(self._classes_last).movedim(-1, self._axis)

    def _read_targets(self, ignore_index: int) -> Tensor | None:
        targets = self.prediction.targets
        if targets is None:
            return None
        targets = targets.detach().to(self.outputs.device)
        if targets.shape == self.outputs.shape:
            return self._read_probabilities(widen(self._arrange(targets).to(self.outputs.dtype)))
        if squeezed(targets.shape[1:]) != squeezed(self._classes_last[1:-1]):
            raise _misfit(tuple(self.outputs.shape), targets)
        targets = targets.reshape(self.counted.shape)
        labels = targets.long()
        self.counted = self.counted & (labels != ignore_index)
        wrong = self.counted & ((labels < 0) | (labels >= self._classes) | (labels != targets))
        if wrong.any():
            raise ValueError(
                f"The label {targets[wrong][0].item()} is out of range: the outputs have "
                f"{self._classes} classes, so labels are whole numbers from 0 to "
                f"{self._classes - 1}. Renumber them, in `forward=` if need be, or name the label "
                "to leave out with `Categorical(ignore_index=...)`."
            )
        return labels.where(self.counted, 0)

    def _read_probabilities(self, targets: Tensor) -> Tensor:
        valid = (targets.amin(-1) >= 0) & ((targets.sum(-1) - 1).abs() < 1e-2)
        if not (valid | ~self.counted).all():
            raise ValueError(
                "The targets have the outputs' shape but are not class probabilities. Pass "
                "`likelihood=limpet.Gaussian()` for regression or `limpet.Bernoulli()` for "
                "several labels at once."
            )
        return targets.where(self.counted.unsqueeze(-1), 0)

    @cached_property
    def _log_probabilities(self) -> Tensor:
        self._warn_of_probabilities()
        return widen(self._logits).log_softmax(-1)

    def _warn_of_probabilities(self) -> None:
        first = widen(self._logits[:, 0])
        tolerance = max(1e-4, 2 * torch.finfo(self._logits.dtype).eps)
        if ((first.amin(-1) >= 0) & ((first.sum(-1) - 1).abs() < tolerance)).all():
            warnings.warn(
                "The outputs look like probabilities, but Categorical reads them as logits and "
                "applies a second softmax. Return the logits or their log_softmax instead.",
                stacklevel=2,
            )

    @property
    def exact_passes(self) -> int:
        return len(self._counted_positions) * (self._classes - 1)

    def exact(self) -> Iterator[Tensor]:
        """The columns of the triangular factor of diag(p) − p pᵀ.

        With the tail sums q_k = Σ_{j≥k} p_j, column k is √(p_k q_{k+1} / q_k) at class k and
        −p_j √(p_k / (q_k q_{k+1})) at each j > k. Nothing is subtracted, so nothing cancels.
        """
        for position in self._counted_positions:
            log_p = self._log_probabilities[:, position].clamp_min(_LOG_ZERO)
            log_tail = log_p.flip(-1).logcumsumexp(-1).flip(-1)
            log_ratio = (log_p - log_tail)[:, :-1]
            on_class = ((log_ratio + log_tail[:, 1:]) / 2).exp()
            log_scale = (log_ratio - log_tail[:, 1:]) / 2
            for k in range(self._classes - 1):
                vector = torch.zeros_like(self._log_probabilities)
                vector[:, position, k] = on_class[:, k]
                vector[:, position, k + 1 :] = -(log_p[:, k + 1 :] + log_scale[:, k, None]).exp()
                yield self._restore(vector)

    def sample(self, generator: torch.Generator) -> Tensor:
        probabilities = self._log_probabilities.exp()
        cumulative = probabilities.cumsum(-1)
        draws = self._uniform(generator).unsqueeze(-1).to(cumulative) * cumulative[..., -1:]
        labels = torch.searchsorted(cumulative, draws).clamp_max_(self._classes - 1)
        return self._score(probabilities, labels)

    def empirical(self) -> Tensor:
        targets = require_targets(self._targets)
        probabilities = self._log_probabilities.exp()
        if targets.ndim == 2:
            return self._score(probabilities, targets.unsqueeze(-1))
        score = targets - probabilities * targets.sum(-1, keepdim=True)
        return self._balance(score, probabilities.argmax(-1, keepdim=True))

    def _score(self, probabilities: Tensor, labels: Tensor) -> Tensor:
        return self._balance(probabilities.neg_(), labels)

    def _balance(self, score: Tensor, classes: Tensor) -> Tensor:
        """Set one entry so that the score sums to zero: 1 − p cancels on a confident model."""
        score.scatter_(-1, classes, 0)
        return self._restore(score.scatter_(-1, classes, -score.sum(-1, keepdim=True)))

    def loss(self) -> Tensor:
        targets = require_targets(self._targets)
        self._warn_of_probabilities()
        logits = self._arrange(self.outputs).where(self.counted.unsqueeze(-1), 0)
        # In float32, the second derivative p(1 − p) of a confident model would cancel to zero.
        log_p = logits.double().log_softmax(-1)
        if targets.ndim == 2:
            return -log_p.gather(-1, targets.unsqueeze(-1)).squeeze(-1).where(self.counted, 0).sum()
        return -(targets * log_p.clamp_min(_LOG_ZERO)).sum()

    def counted_outputs(self) -> Tensor:
        return self._restore(widen(self._logits).clone())
