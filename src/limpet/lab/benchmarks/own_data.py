"""A user's own data as a benchmark."""

# Annotations stay unevaluated, so that importing the lab does not import NumPy.
from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from limpet.errors import BadValueError, MismatchError
from limpet.lab.benchmarks import Benchmark
from limpet.lab.benchmarks.base import Classes
from limpet.lab.values import (
    Choice,
    Count,
    Flag,
    Positive,
    Scenario,
    Several,
    checked,
    checked_or_none,
)

if TYPE_CHECKING:
    import torch.utils.data

    from limpet.lab.data.dataset import Dataset
    from limpet.lab.data.own import LoadedData

    Given = (
        str
        | os.PathLike[str]
        | Mapping[str, Any]
        | torch.utils.data.Dataset[Any]
        | Callable[[], Any]
    )

OWN_DATA = "own-data"
"""What `Settings.benchmark` holds. `Settings.data` tells one user's data from another's."""

_ORDER = Choice[Literal["natural", "text"]]
_PROTOCOL = {"epochs": 5, "hidden": (100, 100), "batch_size": 128}
_PERMUTED_TASKS = 10
_MAX_FILES = 1000
_SIDES = Several[Annotated[Count, Field(le=4096)]]


class OwnData:
    """Tasks from `.npz` files, mappings of arrays, folders of images or torch `Dataset`s.

    Give one source for each task, or one with `classes_per_task` or with `permute=True`. A source
    may also be a function that returns one, or its name as `module:function`. The data is checked
    at once, and again for each run. Folders and `Dataset`s are read a batch at a time.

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
        first_task_classes: int | None = None,
        class_order: str | None = None,
        image_size: int | tuple[int, int] | None = None,
        trim_labels: bool | None = None,
    ) -> None:
        given = {key: value for key, value in locals().items() if value is not None}
        self._files, self._test_files = _sources(files, "files"), _sources(test_files, "test_files")
        self.options = {key: given[key] for key in given if key != "self"} | {
            "files": self._files,
            "test_files": self._test_files,
        }
        """The arguments that were given."""
        self._reading = {
            "scale": checked_or_none("scale", Positive, scale),
            "class_order": checked_or_none("class_order", _ORDER, class_order) or "natural",
            "trim_labels": checked_or_none("trim_labels", Flag, trim_labels) is not False,
            "image_size": _height_and_width(image_size),
        }
        size = checked_or_none("classes_per_task", Count, classes_per_task)
        first = checked_or_none("first_task_classes", Classes, first_task_classes)
        first = None if first == size else first
        shuffled = checked("shuffle_classes", Flag, shuffle_classes)
        permuted = checked("permute", Flag, permute)
        usual = "domain-incremental" if permuted else "task-incremental"
        self._scenario = checked("scenario", Scenario, scenario or usual)
        self.has_file_per_task = len(self._files) > 1
        self._check_cut(size, first, shuffled, permuted)
        self._cut = (self._scenario, size, shuffled, permuted, *([first] if first else []))

        (datasets, shape, remarks), self.digest = self._read()
        self._reading["image_shape"] = shape
        for remark in remarks:  # before the split, which may fail because of a wrong label
            warnings.warn(remark, stacklevel=2)
        if size is not None:
            tasks = _count_tasks(datasets[0].classes, size, first)
            summary = f"Own data, split into tasks of {size} classes"
            summary += f" after a first of {first}" if first else ""
        elif permuted:
            tasks, summary = _PERMUTED_TASKS, "Own data, with its inputs permuted for each task"
        else:
            tasks, summary = len(datasets), "Own data, one file a task"
        if shape is not None:
            summary += f"; images of {'×'.join(map(str, shape))}"
        self.benchmark = Benchmark(
            summary=summary,
            dataset=OWN_DATA,
            scenario=self._scenario,
            classes_per_task=size,
            first_task_classes=first,
            shuffle_classes=shuffled,
            protocol={**_PROTOCOL, "tasks": tasks},
            ewc_anchors="latest",
            fisher_strength=100.0,
        )
        self.most_tasks = None if permuted else tasks

    def load(self) -> list[Dataset]:
        reading, digest = self._read()
        if digest != self.digest:
            raise MismatchError(
                "The data has changed since it was first read. Start again. A Dataset that draws "
                "at random must use the global generator of torch, NumPy or Python."
            )
        return reading.datasets

    def _read(self) -> tuple[LoadedData, str]:
        from limpet.lab.data.own import content_digest, read_own

        reading = read_own(self._files, self._test_files, self._scenario, **self._reading)
        return reading, content_digest(reading.datasets, self._cut)

    def _check_cut(
        self, size: int | None, first: int | None, shuffled: bool, permuted: bool
    ) -> None:
        if not self._files or self.has_file_per_task + (size is not None) + permuted != 1:
            raise BadValueError(
                "Say in one way where the tasks come from: several files, one for each task; or "
                "one file with classes_per_task; or one file with permute = true."
            )
        if self._test_files and len(self._test_files) != len(self._files):
            raise BadValueError(
                f"There are {len(self._files)} files and {len(self._test_files)} test_files. "
                "Give one test file for each."
            )
        if (shuffled or first) and size is None:
            key = "first_task_classes" if first else "shuffle_classes"
            raise BadValueError(f"{key} needs classes_per_task. Leave it out.")
        if not self.has_file_per_task and permuted != (self._scenario == "domain-incremental"):
            raise BadValueError(
                f"These tasks can't be {self._scenario}. Permuted tasks are domain-incremental; "
                "tasks split by class are task-incremental or class-incremental."
            )


def _count_tasks(classes: int, size: int, first: int | None) -> int:
    later = classes - (first or size)
    if size < 2 or later < 0 or later % size:
        after = f" after a first of {first}" if first else ""
        raise BadValueError(
            f"The data's {classes} classes can't be split into tasks of {size}{after}. Choose a "
            "classes_per_task of 2 or more that divides them, let first_task_classes take the "
            "remainder, or give one file for each task."
        )
    return 1 + later // size


def _height_and_width(value: Any) -> tuple[int, int] | None:
    value = value.lower().replace("x", ",") if isinstance(value, str) else value
    if (sides := checked_or_none("image_size", _SIDES, value)) is None:
        return None
    if len(sides) not in (1, 2):
        raise BadValueError(f"image_size must be one number, or a height and a width: {sides}.")
    return sides[0], sides[-1]


def _sources(given: Any, name: str) -> list[Any]:
    from limpet.lab.data.sources import as_source, is_list_of_examples

    items = given if isinstance(given, list | tuple) and not is_list_of_examples(given) else [given]
    if len(items) > _MAX_FILES:
        raise BadValueError(
            f"{name} lists {len(items):,} files, past the limit of {_MAX_FILES:,}. If they are "
            "examples, give their folder or a Dataset of them."
        )
    return list(map(as_source, items))
