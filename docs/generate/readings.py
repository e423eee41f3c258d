"""How near each reading of the Hessian-free paper comes to its table, on validation data."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from statistics import fmean

from limpet.lab.reports.departures import published_accuracy
from limpet.lab.settings import Settings
from limpet.lab.sweeps.results import MethodResult, Results

SWEEPS = {"Disjoint": "readings-disjoint", "Single-head": "readings-single-head"}

Cell = tuple[str, str]
"""A benchmark and a method."""


@dataclass(frozen=True)
class Reading:
    restarts: bool
    half_is_adams: bool
    anchors: str

    def covers(self, settings: Settings) -> bool:
        # With two tasks there is one anchor, so the two kinds are the same.
        anchors_matter = settings.method == "ewc-exact" and settings.tasks > 2
        return (
            settings.restart_optimizer == self.restarts
            and (settings.momentum == 0.5) == self.half_is_adams
            and (settings.anchors == self.anchors or not anchors_matter)
        )


@dataclass(frozen=True)
class Fit:
    reading: Reading
    rows: Mapping[Cell, MethodResult]

    def accuracy(self, cell: Cell) -> float:
        return self.rows[cell].final.estimate("final_validation_accuracy").mean

    @property
    def miss(self) -> float:
        """The mean distance from the published figures, in points."""
        return fmean(
            abs(self.accuracy(cell) - published_accuracy(row).mean)
            for cell, row in self.rows.items()
        )


def fits(sweeps: Mapping[str, Results]) -> list[Fit]:
    """Of all eight readings, the nearest first."""
    found = []
    for choices in product((True, False), (True, False), ("each", "latest")):
        reading = Reading(*choices)
        rows = {
            (benchmark, row.entry.settings.method): row
            for benchmark, name in SWEEPS.items()
            for row in sweeps[name].methods
            if reading.covers(row.entry.settings)
        }
        found.append(Fit(reading, rows))
    return sorted(found, key=lambda fit: fit.miss)
