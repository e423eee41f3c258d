"""What is kept of a batch's predictions, and their divergence from later ones."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from math import sqrt

import torch
from torch import Tensor

from limpet.data.nesting import map_tensors, tensors
from limpet.data.predictions import Prediction
from limpet.errors import MismatchError
from limpet.likelihoods import Distribution, Likelihood, bind
from limpet.likelihoods.categorical import Softmax
from limpet.support.precision import widen

MOST_EXACT = 1024
# Outcomes kept of each prediction: more where an example makes few predictions.
_LEAST_KEPT, _KEPT_OF_AN_EXAMPLE = 64, 4096
_BLOCK_ENTRIES = 2**19
_LOG_ZERO = -1e4
_BEYOND_CHANCE = 4.0


@dataclass(frozen=True)
class Sums:
    """Over some predictions. All but the first two are zero if whole distributions were kept."""

    predictions: float = 0.0
    divergence: float = 0.0
    unseen: float = 0.0
    """The present probability that the kept outcomes do not account for. Its mean is zero."""
    variance: float = 0.0
    """Of `unseen`, if the outcomes that were not kept moved as the kept ones did."""

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))

    @property
    def mean(self) -> float:
        """`unseen` is a control variate: taking it off removes the noise of a small drift.

        It stays on if it is more than noise, for then probability has gone to outcomes that used
        to be too rare to be drawn, and that is part of the divergence.
        """
        is_noise = abs(self.unseen) <= _BEYOND_CHANCE * sqrt(self.variance)
        total = self.divergence - self.unseen * is_noise
        return max(total, 0.0) / self.predictions if self.predictions else 0.0


@dataclass(frozen=True)
class Outputs:
    """The outputs as they were, and then the tensors of the distribution that the model gave."""

    values: list[Tensor]

    @property
    def can_be_cut(self) -> bool:
        return len(self.values) == 1

    def take(self, examples: slice) -> "Outputs":
        return Outputs([self.values[0][examples]])

    def compare(self, likelihood: Likelihood, now: Prediction) -> tuple[Tensor, Sums]:
        _require_shape(self.values[0].shape, now.outputs.shape)
        values = (each.to(now.outputs.device) for each in self.values)
        outputs = next(values)
        returned = map_tensors(lambda _: next(values), now.distribution)
        then = bind(likelihood, replace(now, outputs=outputs, distribution=returned))
        distribution = bind(likelihood, now)
        total = distribution.divergence(then).sum()
        return total, Sums(distribution.predictions, float(total.detach()))


@dataclass(frozen=True)
class Outcomes:
    """Of a wide softmax: the leading outcomes, and as many drawn from the rest to stand for it.

    Its values are which predictions count and then, for each of those, the outcomes, their
    log-probabilities, and the probability that a drawn outcome stands for.
    """

    values: list[Tensor]
    can_be_cut = True

    @classmethod
    def of(cls, softmax: Softmax, generator: torch.Generator) -> "Outcomes":
        kept = _KEPT_OF_AN_EXAMPLE // softmax.counted.shape[1]
        half = min(max(kept, _LEAST_KEPT), MOST_EXACT) // 2
        blocks = [_drawn(block, half, generator) for block in _log_probabilities(softmax)]
        columns = [torch.cat(column).cpu() for column in zip(*blocks, strict=True)]
        return cls([softmax.counted.cpu(), *columns])

    def take(self, examples: slice) -> "Outcomes":
        counted, *columns = self.values
        start, stop = (int(counted[:end].sum()) for end in (examples.start, examples.stop))
        return Outcomes([counted[examples], *(column[start:stop] for column in columns)])

    def compare(self, likelihood: Likelihood, now: Prediction) -> tuple[Tensor, Sums]:
        softmax = bind(likelihood, now)
        counted, outcomes, then, share = (each.to(now.outputs.device) for each in self.values)
        _require_shape(counted.shape, softmax.counted.shape)
        assert isinstance(softmax, Softmax)
        softmax.counted = counted
        found, start = [], 0
        for block in _log_probabilities(softmax):
            found.append(block.gather(1, outcomes[start : start + len(block)].long()))
            start += len(block)
        change = torch.cat(found).clamp_min(_LOG_ZERO) - then
        half = outcomes.shape[1] // 2
        masses = torch.cat([then[:, :half].exp(), share.expand(-1, half)], 1)
        weights = torch.ones_like(share) if softmax.weights is None else softmax.weights[counted]
        weights = weights.view(-1, 1)
        total = -(weights * masses * change).sum()
        change = change.detach()
        unseen = -(weights * masses * change.clamp_max(50).expm1()).sum()
        variance = ((weights * share).square() * half * change[:, half:].var(1, True, True)).sum()
        return total, Sums(softmax.predictions, *map(float, (total.detach(), unseen, variance)))


Memory = Outputs | Outcomes
KINDS: dict[str, type[Memory]] = {kind.__name__: kind for kind in (Outputs, Outcomes)}


def remember(
    prediction: Prediction, likelihood: Likelihood, generator: torch.Generator
) -> tuple[Memory, Distribution]:
    prediction = prediction.detached()
    # Before it is bound, which may fill the distribution's lazy attributes.
    values = [prediction.outputs, *tensors(prediction.distribution)]
    distribution = bind(likelihood, prediction)
    if isinstance(distribution, Softmax) and distribution._classes > MOST_EXACT:
        return Outcomes.of(distribution, generator), distribution
    distribution.divergence(distribution)  # so that one that has none is refused now
    return Outputs([each.to("cpu", copy=True) for each in values]), distribution


def _log_probabilities(softmax: Softmax) -> Iterator[Tensor]:
    """Of the predictions that count, in blocks that fit the processor's cache."""
    rows = softmax._arrange(softmax.outputs).flatten(0, 1)
    size = max(1, _BLOCK_ENTRIES * (1 if rows.is_cpu else 32) // rows.shape[1])
    for block, counted in zip(rows.split(size), softmax.counted.flatten().split(size), strict=True):
        yield widen(block if counted.all() else block[counted]).log_softmax(-1)


def _drawn(log_p: Tensor, half: int, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Evenly spaced draws from a random start: each outcome's expected share is its probability."""
    leading = log_p.topk(half).indices
    cumulative = log_p.exp().scatter_(1, leading, 0).cumsum_(1)
    share = cumulative[:, -1:] / half
    start = 1 - torch.rand(len(log_p), 1, generator=generator, device="cpu", dtype=torch.float32)
    places = (start + torch.arange(half, device="cpu")).to(share) * share
    drawn = torch.searchsorted(cumulative, places.minimum(cumulative[:, -1:]))
    outcomes = torch.cat([leading, drawn], 1)
    return outcomes.int(), log_p.gather(1, outcomes).clamp_min(_LOG_ZERO), share


def _require_shape(then: torch.Size, now: torch.Size) -> None:
    if then != now:
        raise MismatchError(
            f"The model's predictions had the shape {tuple(then)} and now have {tuple(now)}. If it "
            "has gained classes, give `Drift` a `forward=` that returns the old ones; if its "
            "examples depend on each other, pass `whole_batches=True`."
        )
