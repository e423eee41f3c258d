"""The record of a run: plain data that strict JSON can hold."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from statistics import fmean
from typing import Any

from limpet.lab.settings import Settings

FORMAT = 1
SCORES = (
    "final_accuracy",
    "mean_accuracy",
    "forgetting",
    "peak_forgetting",
    "backward_transfer",
    "forward_transfer",
    "pooled_accuracy",
)

Record = dict[str, Any]

_version = cache(version)  # each call parses the package's whole description


@dataclass
class Outcome:
    """What a run has found so far."""

    accuracy: list[list[float | None]] = field(default_factory=list)
    validation_accuracy: list[list[float | None]] = field(default_factory=list)
    untrained_accuracy: list[float | None] | None = None
    test_examples: list[int] | None = None
    seconds: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(["total", "training", "curvature", "scoring"], 0.0)
    )
    state_bytes: int = 0
    description: str | None = None
    curvature: str | None = None
    penalty: str | None = None
    divergence: str | None = None
    warnings: list[str] = field(default_factory=list)


def average_so_far(accuracy: Sequence[Sequence[Any]]) -> list[float]:
    """After each task, the mean accuracy over the tasks trained up to then."""
    return [fmean(row[: trained + 1]) for trained, row in enumerate(accuracy)]


def matrix_scores(accuracy: Sequence[Sequence[Any]]) -> dict[str, float | None]:
    """The scores that follow from the accuracy matrix alone. docs/lab.md defines them."""
    averages, last = average_so_far(accuracy), accuracy[-1]
    losses = [accuracy[task][task] - last[task] for task in range(len(accuracy) - 1)]
    from_peak = [
        max(row[task] for row in accuracy[task:-1]) - last[task] for task in range(len(losses))
    ]
    return {
        "final_accuracy": averages[-1],
        "mean_accuracy": fmean(averages),
        "forgetting": fmean(losses or [0.0]),
        "peak_forgetting": fmean(from_peak or [0.0]),
        "backward_transfer": -fmean(losses) + 0.0 if losses else None,
    }


def forward_transfer(
    accuracy: Sequence[Sequence[Any]], untrained: Sequence[Any] | None
) -> float | None:
    """The points that a task has gained over the untrained network when its turn comes."""
    if untrained is None or len(accuracy) < 2:
        return None
    return fmean(accuracy[task - 1][task] - untrained[task] for task in range(1, len(accuracy)))


def _scores(outcome: Outcome) -> dict[str, float | None]:
    accuracy, examples = outcome.accuracy, outcome.test_examples
    last: list[Any] = accuracy[-1]
    return matrix_scores(accuracy) | {
        "forward_transfer": forward_transfer(accuracy, outcome.untrained_accuracy),
        "pooled_accuracy": None if examples is None else fmean(last, examples),
    }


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
    record = {
        "format": FORMAT,
        "status": "finished" if finished else "diverged",
        "divergence": outcome.divergence,
        "settings": settings.to_dict(),
        "strength_source": settings.strength_source,
        "scenario": scenario,
        "classes": [list(each) for each in classes],
        "description": outcome.description,
        "curvature": outcome.curvature,
        "penalty": outcome.penalty,
        "warnings": outcome.warnings,
        "accuracy": outcome.accuracy,
        "untrained_accuracy": outcome.untrained_accuracy,
        "test_examples": outcome.test_examples,
        **(_scores(outcome) if finished else dict.fromkeys(SCORES)),
        "state_bytes": outcome.state_bytes,
        "seconds": {phase: round(seconds, 4) for phase, seconds in outcome.seconds.items()},
        "device": device,
        "threads": threads,
        "versions": {
            "python": platform.python_version(),
            **{package: _version(package) for package in ("limpet", "torch", "numpy")},
        },
    }
    if settings.validation > 0:
        held_out = outcome.validation_accuracy
        record["validation_accuracy"] = held_out
        record["final_validation_accuracy"] = average_so_far(held_out)[-1] if finished else None
    return record
