"""How far a sweep has come, and how long the rest should take."""

import time
from collections import defaultdict
from collections.abc import Callable
from statistics import fmean

from limpet.lab.settings import Settings
from limpet.lab.sweeps.schedule import Schedule


class Forecast:
    """Weighs each run by what its method's runs have cost, since they differ manyfold.

    The speed is measured since the sweep was started, so it holds for any number of workers.
    """

    def __init__(self, schedule: Schedule, clock: Callable[[], float] = time.monotonic) -> None:
        self._schedule = schedule
        self._clock, self._start = clock, clock()
        self._under_way: dict[Settings, float] = {}
        self._seconds: dict[str, list[float]] = defaultdict(list)
        self._ended: list[str] = []
        self._failed = 0
        for settings in schedule.names.keys() & schedule.records.keys():
            self._note_cost(settings)

    @property
    def ended(self) -> int:
        return self._schedule.kept + len(self._ended) + self._failed

    @property
    def total(self) -> int:
        return self.ended + self._schedule.left.total()

    @property
    def part_done(self) -> float:
        return (self.ended + sum(self._under_way.values())) / self.total

    def advance(self, settings: Settings, done: float) -> None:
        self._under_way[settings] = done

    def end(self, settings: Settings) -> None:
        self._under_way.pop(settings, None)
        if settings in self._schedule.records:
            self._note_cost(settings)
            self._ended.append(self._schedule.names[settings])
        else:
            self._failed += 1

    def seconds_left(self) -> float | None:
        known = {name: fmean(seconds) for name, seconds in self._seconds.items()}
        usual = fmean(known.values()) if known else 1.0
        names = self._schedule.names
        begun = sum(known.get(names[run], usual) * done for run, done in self._under_way.items())
        behind = sum(known[name] for name in self._ended) + begun
        ahead = sum(known.get(name, usual) * count for name, count in self._schedule.left.items())
        return (self._clock() - self._start) * max(0, ahead - begun) / behind if behind else None

    def _note_cost(self, settings: Settings) -> None:
        seconds = self._schedule.records[settings]["seconds"]["total"]
        self._seconds[self._schedule.names[settings]].append(seconds)


def time_left(seconds: float | None) -> str:
    if seconds is None:
        return "time left not known yet"
    if seconds < 90:
        return f"about {seconds:.0f} s left"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"about {hours} h {minutes} min left" if hours else f"about {minutes} min left"
