"""What is kept of the reference model's predictions, and their divergence from later ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from limpet.data.nesting import map_tensors, tensors
from limpet.data.predictions import Prediction
from limpet.drift.outcomes import LOG_ZERO, MOST_EXACT, Outcomes, Rows, kept_outcomes, shrunk
from limpet.drift.statistics import Divergences
from limpet.errors import MismatchError
from limpet.likelihoods import Distribution, Likelihood, bind
from limpet.likelihoods.categorical import Softmax
from limpet.likelihoods.elementwise import Events, lie_in_unit_interval


@dataclass(frozen=True)
class Outputs:
    """The reference outputs, and then the tensors of the distribution that the model returned."""

    values: list[Tensor]

    @property
    def can_be_cut(self) -> bool:
        return len(self.values) == 1

    @property
    def predictions(self) -> int:
        """As if the last axis held classes."""
        return self.values[0].shape[:-1].numel() if self.values[0].ndim > 1 else len(self.values[0])

    def take(self, examples: slice) -> Self:
        return type(self)([self.values[0][examples]])

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return parts[0] if len(parts) == 1 else cls([torch.cat([p.values[0] for p in parts])])

    def compare(self, likelihood: Likelihood, now: Prediction, details: bool) -> Divergences:
        outputs, *values = (each.to(now.outputs.device) for each in self.values)
        # A state of format 2 does not say what its outputs are.
        were_probabilities = isinstance(self, Probabilities) or (
            now.are_probabilities and lie_in_unit_interval(outputs)
        )
        if outputs.shape != now.outputs.shape:
            zero = 0 if were_probabilities else LOG_ZERO
            outputs, now = _with_new_classes(outputs, zero, now, likelihood)
        returned = map_tensors(lambda _: values.pop(0), now.distribution)
        before = replace(now, outputs=outputs, distribution=returned)
        then = bind(likelihood, replace(before, are_probabilities=were_probabilities))
        distribution = bind(likelihood, now)
        kl = distribution.divergence(then)
        example = torch.arange(len(kl), device=kl.device).repeat_interleave(kl.shape[1])
        weight = distribution.position_weights.to(kl) / distribution.event_size
        found = Divergences(len(kl), example, weight.flatten(), kl.flatten())
        return _with_details(found, then, distribution) if details else found


class Probabilities(Outputs):
    """Of a reference that ends in a softmax or a sigmoid, as the model compared with it may not."""


class Embeddings(Outputs):
    """The reference vectors, whose similarities are taken within whichever group is compared."""


Reference = Outputs | Outcomes
REFERENCES: dict[str, type[Reference]] = {
    k.__name__: k for k in (Outputs, Probabilities, Outcomes, Embeddings)
}


def compare_embeddings(
    then: Sequence[Tensor], now: Sequence[Tensor], likelihood: Likelihood, details: bool
) -> Divergences:
    """Of several micro-batches, whose examples may hold different numbers of vectors."""
    before, after = (torch.cat([each.flatten(0, -2) for each in side]) for side in (then, now))
    device, counts = after.device, [example.shape[:-1].numel() for each in now for example in each]
    reference, present = (likelihood.bind(Prediction(each.to(device))) for each in (before, after))
    kl = present.divergence(reference).flatten()
    example = torch.tensor(counts, device="cpu")
    example = torch.repeat_interleave(example).to(device, non_blocking=True)
    found = Divergences(len(counts), example, torch.ones_like(kl), kl)
    if details:
        nearest = [each.outputs.argmax(-1).flatten() for each in (reference, present)]
        found.details["agrees"] = nearest[0] == nearest[1]
    return found


def reference_of(
    prediction: Prediction, likelihood: Likelihood, generator: torch.Generator
) -> Reference | None:
    """None if no prediction counts."""
    prediction = prediction.detached()
    # Before it is bound, which may fill the distribution's lazy attributes.
    values = [prediction.outputs, *tensors(prediction.distribution)]
    distribution = bind(likelihood, prediction)
    if not distribution.predictions:
        return None
    if isinstance(distribution, Softmax) and distribution.classes > MOST_EXACT:
        rows = Rows.of(distribution)
        return Outcomes.of(rows, generator, kept_outcomes(rows.counted, distribution.classes)).cpu()
    distribution.divergence(distribution)  # so that one that has none is refused now
    kind = Probabilities if prediction.are_probabilities else Outputs
    return kind([each.to("cpu", copy=True) for each in values])


def _with_new_classes(
    then: Tensor, zero: float, now: Prediction, likelihood: Likelihood
) -> tuple[Tensor, Prediction]:
    """Classes or labels that were added to the head had a reference probability of zero."""
    before, after = tuple(then.shape), tuple(now.outputs.shape)
    changed = [axis for axis, (a, b) in enumerate(zip(before, after, strict=False)) if a != b]
    if len(before) == len(after) and len(changed) == 1 and now.distribution is None:
        (axis,) = changed
        padding = (0, 0) * (len(after) - axis - 1) + (0, after[axis] - before[axis])
        if now.targets is not None and now.targets.shape == before:
            now = replace(now, targets=F.pad(now.targets, padding))
        if after[axis] < before[axis]:
            raise shrunk(after[axis])
        distribution = bind(likelihood, now)
        is_class_axis = isinstance(distribution, Softmax) and distribution.axis == axis
        if is_class_axis or (isinstance(distribution, Events) and axis):
            return F.pad(then, padding, value=zero), now
    raise MismatchError(
        f"The model's predictions had the shape {before} and now have {after}. If its examples "
        "depend on each other, pass `whole_batches=True`. If it has other outputs now, give a "
        "`forward=` that returns the old ones."
    )


@torch.no_grad()
def _with_details(found: Divergences, then: Distribution, now: Distribution) -> Divergences:
    counted, details = now.counted.flatten(), {}
    found = Divergences(
        found.examples, found.example[counted], found.weight[counted], found.kl[counted]
    )
    if isinstance(then, Softmax) and isinstance(now, Softmax):
        details = Outcomes.of(Rows.of(then)).compare(Rows.of(now), True).details
    elif isinstance(now, Events):
        details["agrees"] = ((then.outputs > 0) == (now.outputs > 0)).flatten()[counted]
    if now.prediction.targets is not None and "loss_change" not in details:
        change = (now.loss() - then.loss()) / found.weight.sum()
        details["loss_change"] = change.expand(len(found.kl))
    return replace(found, details=details)
