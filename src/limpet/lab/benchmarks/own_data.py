"""A user's own data as a benchmark."""

# Annotations stay unevaluated, so that importing the lab does not import NumPy.
from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from limpet.lab.benchmarks import Benchmark
from limpet.lab.values import checked, choice, flag, optional, positive, whole

if TYPE_CHECKING:
    from limpet.lab.data.dataset import Dataset

OWN_DATA = "own-data"
"""What `Settings.benchmark` holds. `Settings.data` tells one user's data from another's."""

Given = str | os.PathLike[str] | Mapping[str, Any]

_SCENARIO = choice("task-incremental", "class-incremental", "domain-incremental")
_PROTOCOL = {"epochs": 5, "hidden": (100, 100), "batch_size": 128}
_PERMUTED_TASKS = 10
_MAX_FILES = 1000


class OwnData:
    """Tasks from `.npz` files of inputs and labels, or from mappings of the same arrays.

    Give one file for each task, or one file with `classes_per_task` or with `permute=True`.
    The data is read and checked at once, and read again for each run.

    Example:
        data = OwnData("fashion.npz", classes_per_task=2)
        record = run(resolve(data, "ewc-exact", strength=100), data=data)
    """

    def __init__(
        self,
        files: Given | Sequence[Given],
        *,
        test_files: Given | Sequence[Given] = (),
        classes_per_task: int | None = None,
        shuffle_classes: bool = False,
        permute: bool = False,
        scenario: str | None = None,
        scale: float | None = None,
    ) -> None:
        self._files, self._test_files = _sources(files, "files"), _sources(test_files, "test_files")
        self._scale = checked("scale", optional(positive), scale)
        size = checked("classes_per_task", optional(whole()), classes_per_task)
        shuffled = checked("shuffle_classes", flag, shuffle_classes)
        permuted = checked("permute", flag, permute)
        usual = "domain-incremental" if permuted else "task-incremental"
        self._scenario = checked("scenario", _SCENARIO, scenario or usual)
        self.has_file_per_task = len(self._files) > 1
        self._check_cut(size, shuffled, permuted)
        self._cut = (self._scenario, size, shuffled, permuted)

        datasets, self.digest = self._read()
        classes = datasets[0].classes
        if size is not None and (size < 2 or classes % size):
            raise ValueError(
                f"The data's {classes} classes can't be split into tasks of {size}. Choose a "
                "classes_per_task of 2 or more that divides them, or give one file for each task."
            )
        if size is not None:
            tasks, summary = classes // size, f"Own data, split into tasks of {size} classes"
        elif permuted:
            tasks, summary = _PERMUTED_TASKS, "Own data, with its inputs permuted for each task"
        else:
            tasks, summary = len(datasets), "Own data, one file a task"
        self.benchmark = Benchmark(
            summary=summary,
            dataset=OWN_DATA,
            scenario=self._scenario,
            classes_per_task=size,
            shuffle_classes=shuffled,
            protocol={**_PROTOCOL, "tasks": tasks},
            ewc_anchors="latest",
            fisher_strength=100.0,
        )
        self.most_tasks = None if permuted else tasks

    def load(self) -> list[Dataset]:
        datasets, digest = self._read()
        if digest != self.digest:
            raise ValueError("The data has changed since it was first read. Start again.")
        return datasets

    def _read(self) -> tuple[list[Dataset], str]:
        from limpet.lab.data.own import content_digest, load_own

        datasets = load_own(self._files, self._test_files, self._scenario, self._scale)
        return datasets, content_digest(datasets, self._cut)

    def _check_cut(self, size: int | None, shuffled: bool, permuted: bool) -> None:
        if not self._files or self.has_file_per_task + (size is not None) + permuted != 1:
            raise ValueError(
                "Say in one way where the tasks come from: several files, one for each task; or "
                "one file with classes_per_task; or one file with permute = true."
            )
        if self._test_files and len(self._test_files) != len(self._files):
            raise ValueError(
                f"There are {len(self._files)} files and {len(self._test_files)} test_files. "
                "Give one test file for each."
            )
        if shuffled and size is None:
            raise ValueError("shuffle_classes needs classes_per_task. Leave it out.")
        if not self.has_file_per_task and permuted != (self._scenario == "domain-incremental"):
            raise ValueError(
                f"These tasks can't be {self._scenario}. Permuted tasks are domain-incremental; "
                "tasks split by class are task-incremental or class-incremental."
            )


def _sources(given: Any, name: str) -> list[Path | Mapping[str, Any]]:
    items = given if isinstance(given, list | tuple) else [given]
    if len(items) > _MAX_FILES:
        raise ValueError(f"{name} lists {len(items):,} files, past the limit of {_MAX_FILES:,}.")
    if not all(isinstance(item, str | os.PathLike | Mapping) for item in items):
        raise ValueError(
            f"{name} must be an .npz file's path, a mapping such as {{'x': inputs, 'y': labels}}, "
            "or a list of these."
        )
    return [
        item if isinstance(item, Mapping) else Path(os.path.expanduser(item)).absolute()  # noqa: PTH111
        for item in items
    ]
