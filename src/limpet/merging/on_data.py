"""Merging experts whose data is at hand, within a limit on the drift from their base."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from limpet.drift import Drift, Report
from limpet.limit.keep import Keep
from limpet.limit.projection import Projection
from limpet.repairing import repair
from limpet.support.precision import widen

# Each is λ / (1 + λ) for a damping λ. They are among the fractions that `Projection` solves for.
_FRACTIONS = (0.0, 0.2, 0.5, 0.7, 0.85, 0.95)

Origins = Sequence[tuple[Tensor, Tensor]]
log = logging.getLogger("limpet")


@dataclass(frozen=True)
class Expert:
    weights: Mapping[Tensor, Tensor]
    """Its values for weights of the merged model. The others have the base's."""
    data: Keep
    """Batches of its task with their targets, some of them `held_out`."""


@dataclass(frozen=True)
class Gain:
    """How far the mean loss on an expert's held-out examples lies below the base's."""

    expert: float
    merged: float

    @property
    def share(self) -> float | None:
        """None if the expert gains nothing."""
        return self.merged / self.expert if self.expert > 0 else None

    def describe(self, name: str) -> str:
        if self.share is None:
            return f"{name} is no better than the base on its held-out examples. Check its data."
        return (
            f"The merge keeps {self.share:.1%} of the gain of {name}: the held-out loss is "
            f"{self.merged:.3f} below the base's, and the expert's is {self.expert:.3f} below."
        )


@dataclass(frozen=True)
class MergeReport(Report):
    """A `Report` with each expert's gain and the damping that was chosen."""

    gains: dict[str, Gain] = field(default_factory=dict)
    damping: float = 0.0

    def to_dict(self, *, examples: bool = True) -> dict[str, Any]:
        gains = {name: asdict(gain) | {"share": gain.share} for name, gain in self.gains.items()}
        return super().to_dict(examples=examples) | {"gains": gains, "damping": self.damping}


def merge_on_data(
    model: nn.Module,
    origins: Origins,
    experts: Mapping[str, Expert],
    keep: Mapping[str, Keep],
    *,
    base: nn.Module | None,
    max_drift: float,
) -> MergeReport:
    """Write the experts' merge into `model`, and `repair` it until it is within the limit.

        Δ = Σ_t Δ_t N_t (N_t + λ O_t)⁻¹

    N_t and O_t are the second moments of a layer's inputs on expert t's data and on the others'.
    The damping λ is the one under which the smallest share of an expert's gain is largest. At 0
    the changes are summed, and at one less than the number of experts this is RegMean.

    `origins` pairs weights of `model` with the values under which it is the base.
    """
    log.info("Measuring the base and each expert on its held-out examples")
    _assign(origins, {})
    meters = {name: Drift(model, each.data.held_out) for name, each in experts.items()}
    alone, projections = {}, []
    for name, expert in experts.items():
        _assign(origins, expert.weights)
        alone[name] = _gain(meters[name])
        others = {other: each.data for other, each in experts.items() if other != name}
        projections.append(Projection(model, origins, expert.data, others))

    def gains() -> dict[str, Gain]:
        return {name: Gain(alone[name], _gain(meter)) for name, meter in meters.items()}

    best, damping, weights = -torch.inf, 0.0, dict[Tensor, Tensor]()
    for fraction in _FRACTIONS:
        _assign(origins, summed := _summed(origins, projections, fraction))
        score = _score(found := gains())
        shares = [f"{name} {gain.share:.1%}" for name, gain in found.items() if gain.share]
        log.info("Damping %.3g keeps of the gain: %s", fraction / (1 - fraction), ", ".join(shares))
        if score <= best:
            break
        best, damping, weights = score, fraction / (1 - fraction), summed
    _assign(origins, weights)
    del projections, weights, summed

    new = {name: expert.data for name, expert in experts.items()}
    report, found = repair(model, new, keep, base=base, max_drift=max_drift), gains()
    notes = [gain.describe(name) for name, gain in found.items()]
    notes.append(f"The damping, chosen on the held-out examples, is {damping:.3g}.")
    return MergeReport(report.kinds, notes + report.notes, gains=found, damping=damping)


@torch.no_grad()
def _assign(origins: Origins, values: Mapping[Tensor, Tensor]) -> None:
    for weight, origin in origins:
        weight.copy_(values.get(weight, origin))


def _gain(meter: Drift) -> float:
    return -(meter.report().loss_change or 0.0)


def _summed(
    origins: Origins, projections: Sequence[Projection], fraction: float
) -> dict[Tensor, Tensor]:
    """The base plus every expert's projected change, on the CPU."""
    totals: dict[Tensor, Tensor] = {}
    for projection in projections:
        _assign(origins, {})
        projection.move_to(fraction)
        for change in projection.changes:
            origin, weight = widen(change.origin.cpu()), change.weight
            totals[weight] = totals.get(weight, origin) + (weight.detach().cpu() - origin)
    return totals


def _score(gains: Mapping[str, Gain]) -> float:
    shares = [gain.share for gain in gains.values() if gain.share is not None]
    return min(shares) if shares else sum(gain.merged for gain in gains.values())
