"""What a sweep's records say: each method's best strength, and its accuracy there."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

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

    def minus(self, other: "Runs", key: str = "final_accuracy") -> Estimate | None:
        """The difference of a score, paired over the seeds that both have."""
        ours, theirs = ({r["settings"]["seed"]: r[key] for r in x.finished} for x in (self, other))
        return estimate([ours[seed] - theirs[seed] for seed in ours if seed in theirs])


@dataclass(frozen=True)
class MethodResult:
    """One row of the results."""

    entry: Entry
    """With the best point of its grid as its `settings`."""
    tuning: Mapping[float, Runs]
    """By strength, at that point; empty if there was one strength."""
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
    def chosen(self) -> dict[str, Any]:
        """The best values of the grid's settings, besides the strength."""
        keys = () if self.strength is None else self.entry.grid_keys
        return {key: self.entry.settings.value_of(key) for key in keys}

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
            **{
                f"the best {key} is at an end of its grid": self._is_at_end(key)
                for key in self.chosen
            },
            "every strength gave the same accuracies, so it has no effect": self.ignores_strength,
            "the strength is a guess": self.entry.settings.strength_source == "guess",
            f"the {'choice' if self.chosen else 'strength'} is provisional": self.is_provisional
            and self.strength is not None,
            f"{_runs(diverged)} diverged": diverged,
            f"{_runs(self.final.diverged)} at this strength diverged, left out of the mean": (
                self.final.diverged
            ),
            f"{_runs(warned)} gave a warning, which the report quotes": warned,
            f"{_runs(len(self.failures))} failed": self.failures,
            f"{_runs(self.missing)} still to do": self.missing,
        }
        return [remark for remark, holds in conditions.items() if holds]

    def _is_at_end(self, key: str) -> bool:
        values, best = self.entry.grid_values(key), self.chosen[key]
        is_numeric = all(type(value) in (int, float) for value in values)
        return is_numeric and best != 0 and best in (min(values), max(values))


@dataclass(frozen=True)
class Results:
    """What the records of a sweep say. Index it by a row's name, or go through `methods`.

    | A row has | Meaning |
    |---|---|
    | `name`, `strength`, `chosen` | The best strength and grid settings on validation data |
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


def best_candidate(entry: Entry, records: Mapping[Settings, Record]) -> Settings | None:
    """The best mean validation accuracy among those that diverged least. A tie goes to the first.

    Seeds differ more than neighbouring settings do, so an unfinished grid is compared on the
    seeds that all its candidates have, if there are any.
    """
    if not entry.is_searched:
        return entry.candidates[0]
    tried = _tuning(entry, records)
    seeds = [{each["settings"]["seed"] for each in runs.records} for runs in tried.values()]
    common = set(entry.tuning_seeds).intersection(*seeds) or set(entry.tuning_seeds)

    def merit(candidate: Settings) -> tuple[int, float]:
        runs = tried[candidate]
        alike = Runs([each for each in runs.records if each["settings"]["seed"] in common])
        validation = alike.estimate("final_validation_accuracy")
        return -runs.diverged, validation.mean if validation else -math.inf

    return max((each for each in tried if tried[each].finished), key=merit, default=None)


def _tuning(entry: Entry, records: Mapping[Settings, Record]) -> dict[Settings, Runs]:
    """By candidate, for those that have records."""
    count, runs = len(entry.candidates), entry.tuning_runs
    found = {
        candidate: [records[run] for run in runs[index::count] if run in records]
        for index, candidate in enumerate(entry.candidates)
    }
    return {candidate: Runs(each) for candidate, each in found.items() if each}


def _method_result(
    entry: Entry, records: Mapping[Settings, Record], failures: Mapping[Settings, str]
) -> MethodResult:
    best = best_candidate(entry, records)
    chosen = entry if best is None or not entry.grid else replace(entry, settings=best)
    final_runs = [] if best is None else chosen.final_runs(best.strength)
    runs = dict.fromkeys([*entry.tuning_runs, *final_runs])
    done = {run: records[run] for run in runs if run in records}
    is_provisional = any(run not in records for run in entry.tuning_runs)
    all_diverged = best is None and not is_provisional
    return MethodResult(
        entry=chosen,
        tuning={
            candidate.strength: tried
            for candidate, tried in _tuning(entry, records).items()
            if len(entry.strengths) > 1
            and replace(chosen.settings, strength=candidate.strength) == candidate
        },
        strength=None if best is None else best.strength,
        is_provisional=is_provisional,
        final=Runs([records[run] for run in final_runs if run in records]),
        records=done,
        failures={run: failures[run] for run in runs if run in failures and run not in done},
        missing=0 if all_diverged else entry.run_count - len(done),
    )


def _runs(count: int) -> str:
    return f"{count} run" if count == 1 else f"{count} runs"
