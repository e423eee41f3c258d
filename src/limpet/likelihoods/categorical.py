"""The softmax likelihood."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from limpet.data.embeddings import have_unit_length
from limpet.data.predictions import MULTI_LABEL, Prediction
from limpet.errors import BadTypeError, BadValueError
from limpet.likelihoods.base import Distribution, Likelihood, require_finite, require_targets
from limpet.likelihoods.masks import read_mask, squeezed
from limpet.support.precision import wide_dtype, widen

# Stands in for log 0, so that classes masked with −inf give zeros and not NaN.
_LOG_ZERO = -1e4
_LEAST_PROBABILITY = 1e-30  # whose logarithm's gradient still fits float32
_BLOCK = 256


@dataclass(frozen=True)
class Categorical(Likelihood):
    """Outputs are logits (or log-probabilities) of mutually exclusive classes.

    `p(y | x) = softmax(outputs)[y]`, for each example, token or pixel. Targets are class indices,
    or class probabilities in the outputs' shape. Of a model that ends in a softmax, the outputs'
    logarithms are taken.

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
            raise BadTypeError(f"`dim` and `ignore_index` must be whole numbers, but got {self}.")

    def bind(self, prediction: Prediction) -> Distribution:
        shape = tuple(prediction.outputs.shape)
        axis = self._class_axis(prediction) if squeezed(shape[1:]) else None
        if axis is None or shape[axis] < 2:
            raise BadValueError(
                f"Outputs of shape {shape} hold a single logit, and a softmax over one class is "
                "constant. Pass `likelihood=limpet.Bernoulli()` for a binary logit or "
                "`limpet.Gaussian()` for regression. If these are losses, pass `limpet.Loss()`, or "
                "a `forward=` that returns the logits."
            )
        # The model, in place, or a likelihood around this one may have taken the logarithms.
        is_softmax = prediction.are_probabilities and prediction.problem_type != MULTI_LABEL
        if is_softmax and not (prediction.outputs < 0).any():
            prediction = _as_logits(prediction)
        return Softmax(prediction, axis, self.ignore_index)

    def _class_axis(self, prediction: Prediction) -> int:
        shape, targets = tuple(prediction.outputs.shape), prediction.targets
        if self.dim is not None:
            if not 0 < abs(self.dim) < len(shape):
                raise BadValueError(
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
            raise BadValueError(
                f"The class axis of outputs of shape {shape} could be any of {axes}. Declare it: "
                "`likelihood=limpet.Categorical(dim=1)` for channels, `dim=-1` for tokens."
            )
        return axes[0]


def _as_logits(prediction: Prediction) -> Prediction:
    warnings.warn(
        "The outputs look like probabilities, so their logarithms serve as logits. Returning the "
        "logits is faster, and keeps the precision of very small probabilities.",
        stacklevel=1,
    )
    logits = widen(prediction.outputs).clamp(min=_LEAST_PROBABILITY).log()
    return replace(prediction, outputs=logits, are_probabilities=False)


def warn_of_embeddings(outputs: Tensor) -> None:
    """For outputs that are read as logits only because nobody said what they are."""
    if have_unit_length(outputs):
        warnings.warn(
            "The outputs have unit length, as embeddings do, but their dimensions are read as the "
            "logits of classes. Pass `likelihood=limpet.Gaussian()` to hold the embeddings "
            "themselves, or return their scores against the batch from `forward=`, with "
            "`whole_batches=True`. If they are logits, pass `likelihood=limpet.Categorical()`.",
            stacklevel=2,
        )


def _misfit(shape: tuple[int, ...], targets: Tensor) -> BadValueError:
    return BadValueError(
        f"Targets of shape {tuple(targets.shape)} do not fit outputs of shape {shape}. Give one "
        "class index for each prediction, or choose another `likelihood=`."
    )


class Softmax(Distribution):
    """Works on logits arranged as (examples, positions, classes)."""

    def __init__(self, prediction: Prediction, axis: int, ignore_index: int) -> None:
        self.prediction = prediction
        self.axis = axis
        self._shape = prediction.outputs.movedim(axis, -1).shape
        self.classes = self._shape[-1]
        mask = prediction.mask
        if mask is not None and mask.ndim == prediction.outputs.ndim:  # made to broadcast
            mask = mask.squeeze(axis)
        positions = self._shape[1:-1]
        self.counted, self.weights = read_mask(replace(prediction, mask=mask), positions)
        self._targets = self._read_targets(ignore_index)
        self._logits = self.arrange(self.outputs.detach())
        require_finite(self._logits.amax(-1), self.counted, "outputs")

    def arrange(self, values: Tensor) -> Tensor:
        return values.movedim(self.axis, -1).reshape(len(values), -1, self.classes)

    @property
    def labels(self) -> Tensor | None:
        """(examples, positions), if the targets are class indices."""
        return self._targets if self._targets is not None and self._targets.ndim == 2 else None

    def _restore(self, vector: Tensor, power: float = 0.5) -> Tensor:
        if self.weights is not None:
            vector.mul_(self.weights.unsqueeze(-1) ** power)
        if len(self._left_out[0]):
            vector[self._left_out] = 0
        return vector.reshape(self._shape).movedim(-1, self.axis)

    @cached_property
    def _left_out(self) -> tuple[Tensor, ...]:
        return (~self.counted).nonzero(as_tuple=True)

    def _read_targets(self, ignore_index: int) -> Tensor | None:
        targets = self.prediction.targets
        if targets is None:
            return None
        targets = targets.detach().to(self.outputs.device)
        if targets.shape == self.outputs.shape:
            return self._read_probabilities(widen(self.arrange(targets).to(self.outputs.dtype)))
        if squeezed(targets.shape[1:]) != squeezed(self._shape[1:-1]):
            raise _misfit(tuple(self.outputs.shape), targets)
        targets = targets.reshape(self.counted.shape)
        labels = targets.long()
        self.counted = self.counted & (labels != ignore_index)
        wrong = self.counted & ((labels < 0) | (labels >= self.classes) | (labels != targets))
        if wrong.any():
            raise BadValueError(
                f"The label {targets[wrong][0].item()} is out of range: the outputs have "
                f"{self.classes} classes, so labels are whole numbers from 0 to "
                f"{self.classes - 1}. Renumber them, in `forward=` if need be, or name the label "
                "to leave out with `Categorical(ignore_index=...)`."
            )
        return labels.where(self.counted, 0)

    def _read_probabilities(self, targets: Tensor) -> Tensor:
        valid = (targets.amin(-1) >= 0) & ((targets.sum(-1) - 1).abs() < 1e-2)
        if not (valid | ~self.counted).all():
            raise BadValueError(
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
        return len(self._counted_positions) * (self.classes - 1)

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
            for k in range(self.classes - 1):
                vector = torch.zeros_like(self._log_probabilities)
                vector[:, position, k] = on_class[:, k]
                vector[:, position, k + 1 :] = -(log_p[:, k + 1 :] + log_scale[:, k, None]).exp()
                yield self._restore(vector)

    def _probabilities(self) -> Tensor:
        """A new tensor, in which the vector is then made: logits are the largest thing held."""
        self._warn_of_probabilities()
        return self._logits.softmax(-1, dtype=wide_dtype(self._logits))

    def sample(self, generator: torch.Generator) -> Tensor:
        probabilities = self._probabilities()
        draws = self._uniform(generator).unsqueeze(-1).to(probabilities)
        labels = _quantiles(probabilities, draws)
        return self._balance(probabilities.neg_(), labels)

    def empirical(self) -> Tensor:
        targets, probabilities = require_targets(self._targets), self._probabilities()
        if targets.ndim == 2:
            return self._balance(probabilities.neg_(), targets.unsqueeze(-1))
        likeliest = probabilities.argmax(-1, keepdim=True)
        score = probabilities.mul_(-targets.sum(-1, keepdim=True)).add_(targets)
        return self._balance(score, likeliest)

    def _balance(self, score: Tensor, classes: Tensor) -> Tensor:
        """Set one entry so that the score sums to zero: 1 − p cancels on a confident model."""
        score.scatter_(-1, classes, 0)
        return self._restore(score.scatter_(-1, classes, -score.sum(-1, keepdim=True)))

    def _counted_logits(self) -> Tensor:
        logits = widen(self.arrange(self.outputs))
        return logits.where(self.counted.unsqueeze(-1), 0) if len(self._left_out[0]) else logits

    def loss(self) -> Tensor:
        targets = require_targets(self._targets)
        self._warn_of_probabilities()
        # Relative to the likeliest class, or the second derivative p(1 − p) would cancel.
        logits = self._counted_logits()
        top, likeliest = logits.max(-1, keepdim=True)
        relative = (logits - top).scatter(-1, likeliest, 0)
        log_p = relative - relative.exp().scatter(-1, likeliest, 0).sum(-1, keepdim=True).log1p()
        if targets.ndim == 2:
            return -self._weighted(log_p.gather(-1, targets.unsqueeze(-1)).squeeze(-1)).sum()
        return -self._weighted((targets * log_p.clamp_min(_LOG_ZERO)).sum(-1)).sum()

    def counted_outputs(self) -> Tensor:
        return self._restore(widen(self._logits).clone(), power=1)

    def divergence(self, then: Self) -> Tensor:  # type: ignore[override]
        self._warn_of_probabilities()
        before, now = (each._counted_logits().log_softmax(-1) for each in (then, self))
        before = before.detach()
        log_ratio = before.clamp_min(_LOG_ZERO).sub_(now.clamp_min(_LOG_ZERO))
        return self._weighted(torch.linalg.vecdot(before.exp(), log_ratio))


def _quantiles(probabilities: Tensor, draws: Tensor) -> Tensor:
    """The class at each draw's place in the cumulative sum, found a block at a time if many."""
    classes = probabilities.shape[-1]
    if classes <= 2 * _BLOCK:
        cumulative = probabilities.cumsum(-1).contiguous()
        return torch.searchsorted(cumulative, draws * cumulative[..., -1:]).clamp_max_(classes - 1)
    whole, rest = probabilities.tensor_split([classes - classes % _BLOCK], dim=-1)
    sums = torch.cat([whole.unflatten(-1, (-1, _BLOCK)).sum(-1), rest.sum(-1, keepdim=True)], -1)
    block = _quantiles(sums, draws)
    cumulative, own = sums.cumsum(-1), sums.gather(-1, block)
    within = (draws * cumulative[..., -1:] - cumulative.gather(-1, block)) / own + 1
    members = block * _BLOCK + torch.arange(_BLOCK, device=block.device)
    inside = probabilities.gather(-1, members.clamp_max(classes - 1)) * (members < classes)
    return (block * _BLOCK + _quantiles(inside, within.clamp(2**-24, 1))).clamp_max_(classes - 1)
