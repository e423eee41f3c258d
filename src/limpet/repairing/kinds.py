"""The kinds' reference predictions, and the part of their examples that each stage reads."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from limpet.data.batches import Batch
from limpet.data.huggingface import causal_model
from limpet.drift import Drift, KindReport
from limpet.limit import sampling
from limpet.limit.caching import new_drift
from limpet.limit.keep import Keep
from limpet.limit.kind import recorded, require_precision

_LOG = logging.getLogger("limpet")


@dataclass
class Kind:
    """The search reads the teacher's last quarter, which the moments and the steps leave alone."""

    keep: Keep
    limit: float
    held_out: Drift
    teacher: Drift

    @classmethod
    def record(cls, model: nn.Module, name: str, keep: Keep, max_drift: float) -> "Kind":
        _LOG.info("Recording the base model's predictions for %r", name)
        split, limit = sampling.split(model, name, keep), keep.max_drift or max_drift
        held_out, teacher = recorded(model, keep, split, None, distils=True)
        assert teacher is not None
        require_precision(name, keep, held_out, limit, None)
        return cls(keep, limit, held_out, teacher)

    @property
    def fitted(self) -> int:
        """How many of the teacher's examples the weights are fitted to."""
        return self.teacher.examples - self.teacher.examples // 4

    def for_moments(self) -> Keep:
        batches = _first(self.teacher.batches, self.fitted)
        return replace(self.keep, examples=batches)

    def weight(self) -> float:
        """In the moments: the further it is over its limit, the more."""
        drift = self.teacher.measure(2 * at_once(self.teacher, 128)).mean
        return max(drift / self.limit, 1) ** 0.5

    def estimate(self) -> float:
        searched = min(self.teacher.examples - self.fitted, 12 * at_once(self.teacher, 128))
        return self.teacher.measure(max(searched, 1), start=self.fitted).mean

    def report(self) -> KindReport:
        return self.held_out.report(limit=self.limit, decode=self.keep.decode)

    def is_surely_over(self) -> bool:
        """Whether a few examples alone take the mean over all of them past the limit."""
        found = self.held_out.measure(max(1, self.held_out.examples // 6))
        total = sum(drift.predictions for drift in self._compared)
        return found.mean * found.predictions > self.limit * total

    def for_compare(self) -> Keep:
        batches = [batch for drift in self._compared for batch in drift.batches]
        return replace(self.keep, examples=batches, held_out=None, max_drift=self.limit)

    @property
    def _compared(self) -> list[Drift]:
        """What `compare` would read."""
        return [self.held_out] + [self.teacher] * (self.keep.held_out is None)


@dataclass
class Task:
    """The tuned model's predictions for its new task."""

    keep: Keep
    held_out: Drift

    @classmethod
    def record(cls, model: nn.Module, name: str, new: Any, kinds: Mapping[str, Kind]) -> "Task":
        if not isinstance(new, Keep):  # its outputs mean what the kinds' do, if those agree
            first, *others = (kind.keep for kind in kinds.values())
            names = ("likelihood", "forward", "whole_batches")
            agreed = (n for n in names if all(getattr(o, n) == getattr(first, n) for o in others))
            new = Keep(new, **{n: getattr(first, n) for n in agreed})
        split = sampling.split(model, name, new)
        held_out = _first(split.held_out, 4 * _most_at_once(model))
        return cls(replace(new, examples=split.train), new_drift(model, new, held_out, None))

    def teacher(self, steps: int) -> Drift:
        """Call it while the model has the tuned weights."""
        examples = steps * at_once(self.held_out, 128)
        return new_drift(self.held_out.model, self.keep, _first(self.keep.examples, examples), None)


def at_once(drift: Drift, predictions: int) -> int:
    """The examples of one pass, which make about that many predictions."""
    each = max(drift.predictions / drift.examples, 1)
    return min(max(round(predictions / each), 1), _most_at_once(drift.model))


def _most_at_once(model: nn.Module) -> int:
    return 32 if causal_model(model) is None else 4


def _first(batches: list[Batch], examples: int) -> list[Batch]:
    for count, batch in enumerate(batches, start=1):
        if (examples := examples - sampling.examples_in(batch)) <= 0:
            return batches[:count]
    return batches
