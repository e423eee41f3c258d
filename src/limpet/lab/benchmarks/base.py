"""What a benchmark is."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from limpet.errors import BadTypeError, ExtensionError
from limpet.lab.settings import Settings
from limpet.lab.values import Anchors, Count, Scenario

Classes = Annotated[Count, Field(ge=2)]


class Benchmark:
    """A sequence of tasks, with the protocol by which they are learned.

    Subclass it, and name yours as `module:Class` or pass the class. Either override `tasks`, or
    name a built-in `dataset` and say how it is cut.

    Example:
        class Halves(Benchmark):
            summary = "Digits 0-4, then 5-9, one head a task"
            dataset = "digits"
            classes_per_task = 5
            protocol = {"tasks": 2, "epochs": 10}
    """

    summary: str = ""
    """The tasks, in a line."""
    scenario: Scenario = "task-incremental"
    """Only in the first is the task known at test time, so that it picks the head."""
    protocol: Mapping[str, Any] = {}
    """The settings of its runs. `tasks` must be among them."""
    dataset: str = ""
    """`mnist`, `cifar10`, `cifar100` or `digits`."""
    classes_per_task: int | None = None
    """Without it, each task holds every class under its own permutation of the pixels."""
    first_task_classes: int | None = None
    """If the first task has more classes than the others."""
    shuffle_classes: bool = False
    network: str = "mlp"
    """`mlp` or `resnet`. For another, put `model` in the protocol."""
    backbone_rate: float | None = None
    """The learning rate where a pretrained backbone trains in full, if it differs."""
    ewc_anchors: Anchors = "latest"
    direction_decay: float | None = None
    """That setting of `hf-momentum`, where it trains with Adam."""
    fisher_strength: float = 100.0
    """A guess at a good strength for the exact Fisher, from which the other guesses follow."""
    revision: int = 0
    """Raise it to invalidate stored runs after a change outside its code, such as of data."""

    def __init__(self, /, **attributes: Any) -> None:
        if strange := [name for name in attributes if not hasattr(self, name)]:
            raise BadTypeError(f"A benchmark has no {strange[0]!r}.")
        vars(self).update(attributes)

    @property
    def cuts_dataset(self) -> bool:
        return type(self).tasks is Benchmark.tasks

    @property
    def task_known(self) -> bool:
        return self.scenario == "task-incremental"

    def tasks(self, settings: Settings, data_dir: Path | None) -> Sequence[Any]:
        """The data of each task, in any form that `OwnData` takes.

        The usual form is a mapping of the arrays `x`, `y`, `x_test` and `y_test`. Seed your own
        generators from `settings.seed`, as the global ones are, so that all methods meet the same
        tasks.
        """
        raise NotImplementedError

    def arrays(self, data_dir: Path | None) -> dict[str, Any]:
        """`dataset` as `x`, `y`, `x_test` and `y_test`, scaled as a network sees it."""
        from limpet.lab.data import DATASETS

        if self.dataset not in DATASETS:
            raise ExtensionError(f"For `arrays`, set `dataset` to one of {', '.join(DATASETS)}.")
        data = DATASETS[self.dataset](data_dir)
        x, x_test = data.scaled(data.train_inputs), data.scaled(data.test_inputs)
        y, y_test = data.train_labels.astype("int64"), data.test_labels.astype("int64")
        return {"x": x, "y": y, "x_test": x_test, "y_test": y_test}
