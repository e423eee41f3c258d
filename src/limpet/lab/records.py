"""The record of a run: plain data that strict JSON can hold."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from statistics import fmean
from typing import Any

from limpet.lab.settings import Settings

FORMAT = 1

Record = dict[str, Any]


@dataclass
class Outcome:
    """What a run has found so far."""

    accuracy: list[list[float | None]] = field(default_factory=list)
    validation_accuracy: list[list[float | None]] = field(default_factory=list)
    seconds: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(["total", "training", "curvature", "scoring"], 0.0)
    )
    state_bytes: int = 0
    curvature: str | None = None
    penalty: str | None = None
    divergence: str | None = None
    warnings: list[str] = field(default_factory=list)


def average_so_far(accuracy: Sequence[Sequence[Any]]) -> list[float]:
    """After each task, the mean accuracy over the tasks trained up to then."""
    return [fmean(row[: trained + 1]) for trained, row in enumerate(accuracy)]


def forgetting(accuracy: Sequence[Sequence[Any]]) -> float:
    """The points that a task loses between its own training and the end; the last loses none."""
    losses = [accuracy[task][task] - accuracy[-1][task] for task in range(len(accuracy) - 1)]
    return fmean(losses) if losses else 0.0


def make_record(
    settings: Settings,
    outcome: Outcome,
    *,
    scenario: str,
    classes: Sequence[Sequence[int | str]],
    device: str,
    threads: int,
) -> Record:
    finished = outcome.divergence is None
    averages = average_so_far(outcome.accuracy)
    record = {
        "format": FORMAT,
        "status": "finished" if finished else "diverged",
        "divergence": outcome.divergence,
        "settings": settings.to_dict(),
        "strength_source": settings.strength_source,
        "scenario": scenario,
        "classes": [list(each) for each in classes],
        "curvature": outcome.curvature,
        "penalty": outcome.penalty,
        "warnings": outcome.warnings,
        "accuracy": outcome.accuracy,
        "final_accuracy": averages[-1] if finished else None,
        "mean_accuracy": fmean(averages) if finished else None,
        "forgetting": forgetting(outcome.accuracy) if finished else None,
        "state_bytes": outcome.state_bytes,
        "seconds": {phase: round(seconds, 4) for phase, seconds in outcome.seconds.items()},
        "device": device,
        "threads": threads,
        "versions": {
            "python": platform.python_version(),
            **{package: version(package) for package in ("limpet", "torch", "numpy")},
        },
    }
    if settings.validation > 0:
        held_out = outcome.validation_accuracy
        record["validation_accuracy"] = held_out
        record["final_validation_accuracy"] = average_so_far(held_out)[-1] if finished else None
    return record
