"""The two bounds between which the other methods lie."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from limpet.lab.methods.base import Method

if TYPE_CHECKING:
    from limpet.lab.benchmarks.examples import Batch
    from limpet.lab.methods.experience import Experience


class Unprotected(Method):
    summary = "No protection: the lower bound"
    has_strength = False


class Joint(Method):
    summary = "Trains on all tasks so far: the upper bound"
    has_strength = False
    replays = True
    _bytes = 0

    def start_task(self, experience: Experience) -> None:
        self._bytes = sum(each.nbytes for each in experience.earlier)

    def state_bytes(self) -> int:
        return self._bytes

    def batches(self, experience: Experience, batches: Iterable[Batch]) -> Iterable[Batch]:
        return experience.mixed()
