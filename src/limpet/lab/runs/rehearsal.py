"""A run up to its first step, for the sake of its refusals."""

from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from limpet.errors import DegenerateError
from limpet.lab.benchmarks import Benchmark
from limpet.lab.benchmarks.loading import Course, cut_course, load_course
from limpet.lab.benchmarks.own_data import OwnData
from limpet.lab.data.dataset import Dataset
from limpet.lab.methods.lesson import Lesson
from limpet.lab.runs.preparing import seeded_model, source_of
from limpet.lab.settings import Settings
from limpet.lab.training.learner import Learner

# An example's shape and the numbers of training and test examples, of what would be downloaded.
_DOWNLOADS = {"mnist": ((784,), 60_000, 10_000), "cifar10": ((3, 32, 32), 50_000, 10_000)}


class Rehearsal:
    def __init__(
        self, data: OwnData | None, data_dir: Path | None, device: torch.device, *, is_remote: bool
    ) -> None:
        """`is_remote`: the runs are for other machines, so `data_dir` need not be on this one."""
        self._data, self._data_dir, self._device = data, data_dir, device
        self._is_remote = is_remote
        self._latest: dict[object, Course] = {}

    def first_step(self, settings: Settings) -> None:
        source = source_of(settings, self._data)
        is_users = isinstance(source, Benchmark) and not source.cuts_dataset
        if is_users and self._is_remote:
            return
        cut = settings if is_users else (settings.tasks, settings.validation)
        if cut not in self._latest:
            self._latest.clear()
            self._latest[cut] = self._course(source, settings)
        course = self._latest[cut]
        with seeded_model(course, settings, self._device) as model, suppress(DegenerateError):
            learner = Learner(model, settings)
            lesson = Lesson(
                course.tasks[:1],
                settings,
                torch.Generator(),
                lambda: None,
                task_known=course.benchmark.scenario == "task-incremental",
                replays=learner.replays,
            )
            for batch in islice(learner.start_task(lesson), 1):
                learner.step(lesson, batch, 0)

    def _course(self, source: Benchmark | OwnData, settings: Settings) -> Course:
        is_elsewhere = self._is_remote or self._data_dir is None
        if isinstance(source, Benchmark) and source.cuts_dataset and is_elsewhere:
            sizes = _DOWNLOADS.get(source.dataset)
            if sizes is not None:
                return cut_course(_blank(*sizes), source, settings, self._device)
        return load_course(source, settings, self._data_dir, self._device)


def _blank(shape: tuple[int, ...], train: int, test: int) -> Dataset:
    inputs, labels = np.broadcast_to(np.uint8(0), (train, *shape)), np.arange(train) % 10
    return Dataset(inputs, labels, inputs[:test], labels[:test], classes=10)
