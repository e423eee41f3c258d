"""An experiment with every setting worked out, and the runs that it stands for."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from limpet.lab.benchmarks.own_data import OwnData
from limpet.lab.settings import Settings, format_value
from limpet.lab.sweeps.grids import Label, Seeds, Strengths


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One row of a comparison: a method under one set of settings."""

    name: Label
    summary: str = field(default="", compare=False)
    has_penalty: bool
    settings: Settings
    """Its runs differ from these in strength and seed, in a grid, or by being retrained."""
    strengths: Strengths
    """In rising order."""
    tuning_seeds: Seeds
    seeds: Seeds
    retrain: bool
    """Whether the final runs train on all the data, with none held out."""
    grid: tuple[Settings, ...] = ()
    """The settings to choose from, at each of the strengths. Empty if there is only one."""
    grid_keys: tuple[str, ...] = ()
    """The settings that were given several values."""

    @property
    def has_strength(self) -> bool:
        return self.settings.strength_source is not None

    @cached_property
    def candidates(self) -> list[Settings]:
        """Every point of the grid at every strength. Where none is given, each has its default."""
        return [
            replace(point, strength=strength)
            for point in self.grid or (self.settings,)
            for strength in (
                self.strengths
                if point.strength_source == "given" or not self.grid
                else [point.strength]
            )
        ]

    @property
    def is_searched(self) -> bool:
        return len(self.candidates) > 1

    @cached_property
    def tuning_runs(self) -> list[Settings]:
        """Seed by seed, so that a sweep cut short has complete curves. One candidate needs none."""
        seeds = self.tuning_seeds if self.is_searched else ()
        return [replace(each, seed=seed) for seed in seeds for each in self.candidates]

    def grid_values(self, key: str) -> list[Any]:
        return list(dict.fromkeys(point.value_of(key) for point in self.grid))

    def grid_point(self, settings: Settings) -> str:
        return ", ".join(f"{key}={format_value(settings.value_of(key))}" for key in self.grid_keys)

    def searched(self) -> list[str]:
        """Each setting of the grid with its values, in words."""
        values = {
            key: " | ".join(map(format_value, self.grid_values(key))) for key in self.grid_keys
        }
        return [f"{key} {each}" for key, each in values.items()]

    @property
    def final_settings(self) -> Settings:
        return replace(self.settings, validation=0.0) if self.retrain else self.settings

    def final_runs(self, strength: float) -> list[Settings]:
        settings = self.final_settings
        return [replace(settings, strength=strength, seed=seed) for seed in self.seeds]

    @property
    def run_count(self) -> int:
        """Known before any run is: a tuning run at the best strength may also be a final one."""
        tuned = set(self.tuning_seeds) if self.is_searched else set()
        further = set(self.seeds) if self.retrain else set(self.seeds) - tuned
        return len(tuned) * len(self.candidates) + len(further)


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """A comparison with every setting worked out. `read_experiment` makes one, and `sweep` runs it.

    Each of its `entries` is a row, with a `name`, `settings`, `strengths`, `tuning_seeds` and
    `seeds`.

    Example:
        >>> from limpet.lab import read_experiment
        >>> experiment = read_experiment("split-mnist", methods="none,ewc-exact", seeds=1)
        >>> [row.name for row in experiment.entries], experiment.run_count
        (['none', 'ewc-exact'], 16)
    """

    title: str
    summary: str
    """The tasks, in a few words."""
    entries: tuple[Entry, ...]
    migrated_digests: Mapping[str, str] = field(default_factory=dict, compare=False)

    # Needed only to run it. They belong to one machine, and are not saved with the records.
    source: tuple[Any, ...] | None = field(default=None, compare=False, repr=False)
    data: OwnData | None = field(default=None, compare=False)
    code_folder: Path | None = field(default=None, compare=False)
    device: str = field(default="auto", compare=False)

    @property
    def benchmark(self) -> str:
        return self.entries[0].settings.benchmark

    @property
    def run_count(self) -> int:
        return sum(entry.run_count for entry in self.entries)
