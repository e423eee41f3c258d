"""Which run comes next: a method's tuning runs first, then its final ones at the best settings."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, zip_longest

from limpet.lab.records import Record
from limpet.lab.settings import Settings
from limpet.lab.sweeps.experiment import Entry, Experiment
from limpet.lab.sweeps.results import best_candidate


class Schedule:
    def __init__(self, experiment: Experiment, records: dict[Settings, Record]) -> None:
        self.records = records
        self.entries = {entry.name: entry for entry in experiment.entries}
        self.ready: deque[Settings] = deque()
        self.names: dict[Settings, str] = {}
        """Of every run that is known to be needed, the entry that it counts for."""
        self.left = Counter({entry.name: entry.run_count for entry in experiment.entries})
        """By entry, the runs that have not ended, also those that wait for a strength."""
        self.kept = 0
        """Runs that had a record at the start."""
        self._tuning = {
            entry: {run for run in entry.tuning_runs if run not in records}
            for entry in experiment.entries
        }
        finals = self._due_finals()
        self._queue(
            {each: [*each.tuning_runs, *finals.get(each, [])] for each in experiment.entries}
        )

    def end(self, settings: Settings, record: Record | None) -> None:
        """Note a run's record, or None if it failed."""
        if record is not None:
            self.records[settings] = record
        self.left[self.names[settings]] -= 1
        for outstanding in self._tuning.values():
            outstanding.discard(settings)
        self._queue(self._due_finals())

    def _due_finals(self) -> dict[Entry, list[Settings]]:
        """The further runs of the entries whose tuning has just ended."""
        due = {}
        for entry in [each for each, outstanding in self._tuning.items() if not outstanding]:
            del self._tuning[entry]
            if (best := best_candidate(entry, self.records)) is None:
                self.left[entry.name] -= entry.run_count - len(entry.tuning_runs)
            else:
                tuning = set(entry.tuning_runs)
                finals = replace(entry, settings=best).final_runs(best.strength)
                due[entry] = [run for run in finals if run not in tuning]
        return due

    def _queue(self, runs: Mapping[Entry, Sequence[Settings]]) -> None:
        """The entries take turns, so that a sweep cut short has something of each."""
        turns = zip_longest(*([(entry, run) for run in runs[entry]] for entry in runs))
        for entry, run in filter(None, chain.from_iterable(turns)):
            if run in self.names or run in self.records:  # two entries may share a run
                self.left[entry.name] -= 1
                self.kept += run not in self.names
            else:
                self.ready.append(run)
            self.names.setdefault(run, entry.name)
