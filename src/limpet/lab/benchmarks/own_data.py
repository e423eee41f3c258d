"""A user's own data as a benchmark."""

# Annotations stay unevaluated, so that importing the lab does not import NumPy.
from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from limpet.errors import BadValueError, MismatchError
from limpet.lab.benchmarks import Benchmark
from limpet.lab.values import (
    checked,
    choice,
    flag,
    optional,
    positive,
    several,
    whole,
)

if TYPE_CHECKING:
    import torch.utils.data

    from limpet.lab.data.dataset import Dataset
    from limpet.lab.data.own import Reading

    Given = (
        str
        | os.PathLike[str]
        | Mapping[str, Any]
        | torch.utils.data.Dataset[Any]
        | Callable[[], Any]
    )

OWN_DATA = "own-data"
"""What `Settings.benchmark` holds. `Settings.data` tells one user's data from another's."""

_SCENARIO = choice("task-incremental", "class-incremental", "domain-incremental")
_PROTOCOL = {"epochs": 5, "hidden": (100, 100), "batch_size": 128}
_PERMUTED_TASKS = 10
_MAX_FILES = 1000
_MAX_IMAGE_SIDE = 4096


class OwnData:
    """Tasks from `.npz` files, mappings of arrays, folders of images or torch `Dataset`s.

    Give one source for each task, or one with `classes_per_task` or with `permute=True`. A source
    may also be a function that returns one, or its name as `module:function`. The data is checked
    at once, and again for each run. Folders and `Dataset`s are read a batch at a time.

    Example:
        data = OwnData("fashion.npz", classes_per_task=2)
        record = run(resolve(data, "ewc-exact", strength=100), data=data)
    """

    # For objects that were pickled without them.
    _class_order: str | None = None
    _image_size: tuple[int, int] | None = None
    _image_shape: tuple[int, ...] | None = None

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
    ) -> None:
        self._files, self._test_files = _sources(files, "files"), _sources(test_files, "test_files")
        self._scale = checked("scale", optional(positive), scale)
        self._class_order = checked("class_order", optional(choice("natural", "text")), class_order)
        self._image_size = checked("image_size", optional(_height_and_width), image_size)
        size = checked("classes_per_task", optional(whole()), classes_per_task)
        first = checked("first_task_classes", optional(whole(2)), first_task_classes)
        first = None if first == size else first
        shuffled = checked("shuffle_classes", flag, shuffle_classes)
        permuted = checked("permute", flag, permute)
        usual = "domain-incremental" if permuted else "task-incremental"
        self._scenario = checked("scenario", _SCENARIO, scenario or usual)
        self.has_file_per_task = len(self._files) > 1
        self._check_cut(size, first, shuffled, permuted)
        self._cut = (self._scenario, size, shuffled, permuted, *([first] if first else []))

        (datasets, self._image_shape, remarks), self.digest = self._read()
        for remark in remarks:  # before the split, which a stray label may be about to spoil
            warnings.warn(remark, stacklevel=2)
        if size is not None:
            tasks = _count_tasks(datasets[0].classes, size, first)
            summary = f"Own data, split into tasks of {size} classes"
            summary += f" after a first of {first}" if first else ""
        elif permuted:
            tasks, summary = _PERMUTED_TASKS, "Own data, with its inputs permuted for each task"
        else:
            tasks, summary = len(datasets), "Own data, one file a task"
        if self._image_shape is not None:
            summary += f"; images of {'×'.join(map(str, self._image_shape))}"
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

    def _read(self) -> tuple[Reading, str]:
        from limpet.lab.data.own import content_digest, read_own

        reading = read_own(
            self._files,
            self._test_files,
            self._scenario,
            self._scale,
            class_order=self._class_order,
            image_size=self._image_size,
            image_shape=self._image_shape,
        )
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


def _height_and_width(value: Any) -> tuple[int, int]:
    sides = several(whole(1, _MAX_IMAGE_SIDE))(
        value.lower().replace("x", ",") if isinstance(value, str) else value
    )
    if len(sides) not in (1, 2):
        raise ValueError("one number, or a height and a width")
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
