"""Telling the user which kind held the new task back."""

from collections.abc import Collection, Mapping
from statistics import fmean

from limpet.drift import KindReport
from limpet.limit.budget import Budget

_NOTICEABLE = 0.03  # nats of the new task's loss
_NEAR = 0.25


def cost_notes(
    budgets: Mapping[str, Budget], reports: Mapping[str, KindReport], own: Collection[str]
) -> list[str]:
    """A multiplier is the loss that a nat more of its limit would save, to first order."""
    costs = {
        name: _late_multiplier(budget) * budget.limit
        for name, budget in budgets.items()
        if reports[name].drift > _NEAR * budget.limit
    }
    name = max(costs, key=costs.__getitem__, default=None)
    if name is None or costs[name] < _NOTICEABLE:
        return []
    remedy = how_to_loosen(name, budgets[name].limit, is_own=name in own)
    return [f"The limit on {name!r} held the new task back most. {remedy}"]


def how_to_loosen(name: str, limit: float, *, is_own: bool) -> str:
    examples, file = ("", "") if is_own else ("examples, ", "FILE")
    looser = f"{4 * limit:g}"
    return (
        "To learn more and drift more there, "
        f'pass `keep={{"{name}": limpet.Keep({examples}max_drift={looser})}}` or, to a command, '
        f"`--keep '{name}={file}@{looser}'`."
    )


def _late_multiplier(budget: Budget) -> float:
    """The mean over the last third of the run."""
    history = budget.history
    late = [entry.strength for entry in history if entry.step >= history[-1].step * 2 / 3]
    per_strength = budget.multiplier / budget.strength if budget.strength else 1.0
    return fmean(late or [0.0]) * per_strength
