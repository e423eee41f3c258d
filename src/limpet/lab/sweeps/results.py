"""What a sweep's records say: each method's best strength, and its accuracy there."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from limpet.lab.records import Record
from limpet.lab.settings import Settings
from limpet.lab.sweeps.estimates import Estimate, estimate
from limpet.lab.sweeps.experiment import Entry, Experiment
from limpet.lab.sweeps.folder import SweepFolder


@dataclass(frozen=True)
class Runs:
    """The records of one strength, over seeds. Estimates leave out those that diverged."""

    records: Sequence[Record]

    @property
    def finished(self) -> list[Record]:
        return [record for record in self.records if record["status"] == "finished"]

    @property
    def diverged(self) -> int:
        return len(self.records) - len(self.finished)

    def estimate(self, key: str) -> Estimate | None:
        """None unless every record has the score: a mean over fewer seeds would mislead."""
        scores = [record[key] for record in self.finished if record.get(key) is not None]
        return estimate(scores) if len(scores) == len(self.finished) else None


@dataclass(frozen=True)
class MethodResult:
    """One row of the results."""

    entry: Entry
    tuning: Mapping[float, Runs]
    """By strength; empty if there was no choice to make."""
    strength: float | None
    """The best so far on validation data; None until some tuning run has finished."""
    is_provisional: bool
    """Whether tuning runs are still missing, which could change the strength."""
    final: Runs
    """The reported runs, at `strength`."""
    records: Mapping[Settings, Record]
    """Of its tuning runs, and of its final runs at `strength`."""
    failures: Mapping[Settings, str]
    missing: int

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def accuracy(self) -> Estimate | None:
        return self.final.estimate("final_accuracy")

    @property
    def seconds(self) -> Estimate | None:
        return estimate([record["seconds"]["total"] for record in self.final.finished])

    @property
    def ignores_strength(self) -> bool:
        """Whether each seed gave the same accuracies at every strength."""
        outcomes = [
            [(each["accuracy"], each.get("validation_accuracy")) for each in runs.records]
            for runs in self.tuning.values()
        ]
        is_complete = len(outcomes) > 1 and not self.is_provisional and bool(self.final.finished)
        return is_complete and all(each == outcomes[0] for each in outcomes)

    @property
    def edge(self) -> str | None:
        """The end of the grid beyond which a better strength may lie. Nothing lies below 0."""
        grid = self.entry.strengths
        if len(grid) == 1 or not self.strength or self.ignores_strength:
            return None
        return {grid[0]: "lowest", grid[-1]: "highest"}.get(self.strength)

    @property
    def remarks(self) -> list[str]:
        """All that a reader of this row must be told."""
        diverged = Runs(list(self.records.values())).diverged
        warned = sum(bool(record["warnings"]) for record in self.records.values())
        conditions = {
            f"the best strength is the {self.edge} of its grid: widen the grid": self.edge,
            "every strength gave the same accuracies, so it has no effect": self.ignores_strength,
            "the strength is a guess": self.entry.settings.strength_source == "guess",
            "the strength is provisional": self.is_provisional and self.strength is not None,
            f"{_runs(diverged)} diverged": diverged,
            f"{_runs(self.final.diverged)} at this strength diverged, left out of the mean": (
                self.final.diverged
            ),
            f"{_runs(warned)} gave a warning, which the report quotes": warned,
            f"{_runs(len(self.failures))} failed": self.failures,
            f"{_runs(self.missing)} still to do": self.missing,
        }
        return [remark for remark, holds in conditions.items() if holds]


@dataclass(frozen=True)
class Results:
    """What the records of a sweep say. Index it by a row's name, or go through `methods`.

    | A row has | Meaning |
    |---|---|
    | `name`, `strength` | The strength is the best on validation data |
    | `accuracy` | Final test accuracy there, as `mean`, standard `error` and `seeds`; or None |
    | `final` | Those runs: their `records`, and `estimate(key)` of any number in a record |
    | `tuning` | The same for each strength that was tried |
    | `remarks`, `failures`, `missing` | What a reader must be told; errors; runs still to do |

    Example:
        >>> from limpet.lab import sweep
        >>> experiment = {"benchmark": "permuted-digits", "methods": "l2", "seeds": "1-2"}
        >>> row = sweep(experiment, "digits")["l2"]
        >>> row.accuracy.seeds, row.final.estimate("forgetting").seeds
        (2, 2)
    """

    experiment: Experiment
    methods: Sequence[MethodResult]
    damaged: Sequence[str]
    """Why each file that could not be read was passed over."""

    def __getitem__(self, name: str) -> MethodResult:
        return {method.name: method for method in self.methods}[name]

    @property
    def missing(self) -> int:
        """Runs that have no record, those that failed among them."""
        return sum(method.missing for method in self.methods)


def read_results(folder: str | Path) -> Results:
    """The results in a sweep's folder, whether or not the sweep has finished."""
    files = SweepFolder(folder)
    experiment = files.read_experiment()
    records, failures = files.read_records(experiment), files.read_failures()
    methods = [_method_result(entry, records, failures) for entry in experiment.entries]
    return Results(experiment, methods, files.damaged)


def best_strength(entry: Entry, records: Mapping[Settings, Record]) -> float | None:
    """The best mean validation accuracy among the strengths that diverged least; a tie goes low.

    Seeds differ more than neighbouring strengths do, so an unfinished grid is compared on the
    seeds that all its strengths have, if there are any.
    """
    if len(entry.strengths) == 1:
        return entry.strengths[0]
    tried = _tuning(entry, records)
    seeds = [{each["settings"]["seed"] for each in runs.records} for runs in tried.values()]
    common = set(entry.tuning_seeds).intersection(*seeds) or set(entry.tuning_seeds)

    def merit(strength: float) -> tuple[int, float]:
        runs = tried[strength]
        alike = Runs([each for each in runs.records if each["settings"]["seed"] in common])
        validation = alike.estimate("final_validation_accuracy")
        return -runs.diverged, validation.mean if validation else -math.inf

    return max((each for each in tried if tried[each].finished), key=merit, default=None)


def _tuning(entry: Entry, records: Mapping[Settings, Record]) -> dict[float, Runs]:
    found: dict[float, list[Record]] = {}
    for run in entry.tuning_runs:
        if (record := records.get(run)) is not None:
            found.setdefault(run.strength, []).append(record)
    return {strength: Runs(found[strength]) for strength in sorted(found)}


def _method_result(
    entry: Entry, records: Mapping[Settings, Record], failures: Mapping[Settings, str]
) -> MethodResult:
    strength = best_strength(entry, records)
    final_runs = [] if strength is None else entry.final_runs(strength)
    runs = dict.fromkeys([*entry.tuning_runs, *final_runs])
    done = {run: records[run] for run in runs if run in records}
    is_provisional = any(run not in records for run in entry.tuning_runs)
    all_diverged = strength is None and not is_provisional
    return MethodResult(
        entry=entry,
        tuning=_tuning(entry, records),
        strength=strength,
        is_provisional=is_provisional,
        final=Runs([records[run] for run in final_runs if run in records]),
        records=done,
        failures={run: failures[run] for run in runs if run in failures and run not in done},
        missing=0 if all_diverged else entry.run_count - len(done),
    )


def _runs(count: int) -> str:
    return f"{count} run" if count == 1 else f"{count} runs"
