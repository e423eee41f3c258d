"""Cutting a data set into a sequence of tasks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from limpet.errors import BadValueError
from limpet.lab.benchmarks import Benchmark
from limpet.lab.benchmarks.examples import Examples, Stream
from limpet.lab.data.dataset import Dataset
from limpet.lab.data.lazy import Inputs, LazyInputs
from limpet.lab.settings import Settings


@dataclass(frozen=True)
class Task:
    """Every part is in random order, so that its first examples are a fair sample."""

    train: Examples
    validation: Examples
    test: Examples
    classes: tuple[int | str, ...]
    """As the data set names them."""
    outputs: slice
    """The network's outputs that stand for these classes. Labels count all of the outputs."""

    def first(self, count: int) -> "Task":
        return self.mapped(lambda examples: examples.first(count))

    def mapped(self, change: Callable[[Examples], Examples]) -> "Task":
        train, validation, test = map(change, (self.train, self.validation, self.test))
        return replace(self, train=train, validation=validation, test=test)


def make_tasks(
    dataset: Dataset, benchmark: Benchmark, settings: Settings, device: torch.device
) -> list[Task]:
    """The tasks of a run. They depend on the seed alone, so all methods meet the same ones."""
    random = np.random.default_rng(settings.seed)
    size = benchmark.classes_per_task
    if size is None:
        full = _task(dataset, np.arange(dataset.classes), 0, settings, random, device)
        pixels = math.prod(dataset.train_inputs.shape[1:])
        orders = (torch.from_numpy(random.permutation(pixels)) for _ in range(settings.tasks))
        return [full.mapped(partial(replace, pixel_order=order.to(device))) for order in orders]

    ends = range(benchmark.first_task_classes or size, dataset.classes + 1, size)
    if settings.tasks > len(ends):
        raise BadValueError(
            f"{settings.benchmark} has only {len(ends)} tasks, "
            f"but tasks is {settings.tasks}. Ask for fewer."
        )
    classes = np.arange(dataset.classes)
    if benchmark.shuffle_classes:
        random.shuffle(classes)
    return [
        _task(dataset, classes[first:end], first, settings, random, device)
        for first, end in pairwise([0, *ends[: settings.tasks]])
    ]


def task_per_dataset(
    datasets: Sequence[Dataset], benchmark: Benchmark, settings: Settings, device: torch.device
) -> list[Task]:
    """One task a data set. Each has outputs of its own, unless they are domain-incremental."""
    random = np.random.default_rng(settings.seed)
    tasks: list[Task] = []
    for dataset in datasets[: settings.tasks]:
        first = (
            tasks[-1].outputs.stop if tasks and benchmark.scenario != "domain-incremental" else 0
        )
        tasks.append(_task(dataset, np.arange(dataset.classes), first, settings, random, device))
    return tasks


def _task(
    dataset: Dataset,
    classes: NDArray[Any],
    first_output: int,
    settings: Settings,
    random: np.random.Generator,
    device: torch.device,
) -> Task:
    names = [dataset.names[each] if dataset.names else each for each in classes.tolist()]
    output_of = np.zeros(dataset.classes, np.int64)
    output_of[classes] = first_output + np.arange(len(classes))

    def examples(inputs: Inputs, labels: NDArray[Any], rows: NDArray[Any]) -> Examples:
        targets = torch.from_numpy(output_of[labels[rows]]).to(device)
        if isinstance(inputs, LazyInputs):
            draws = np.random.default_rng([settings.seed, first_output])
            return Examples(Stream(inputs[rows], dataset, device, draws), targets)
        return Examples(torch.from_numpy(dataset.scaled(inputs[rows])).to(device), targets)

    train = random.permutation(np.flatnonzero(np.isin(dataset.train_labels, classes)))
    test = random.permutation(np.flatnonzero(np.isin(dataset.test_labels, classes)))
    if len(train) == 0 or len(test) == 0:
        raise BadValueError(
            f"The data has {len(train)} training and {len(test)} test examples of the classes "
            f"{names}. A task needs some of both: use the complete data set."
        )
    held_out = round(settings.validation * len(train))
    if settings.validation > 0 and not 0 < held_out < len(train):
        raise BadValueError(
            f"validation={settings.validation} holds out {held_out} of a task's {len(train)} "
            "examples. Choose a fraction that leaves some on both sides."
        )
    return Task(
        train=examples(dataset.train_inputs, dataset.train_labels, train[held_out:]),
        validation=examples(dataset.train_inputs, dataset.train_labels, train[:held_out]),
        test=examples(dataset.test_inputs, dataset.test_labels, test),
        classes=tuple(names),
        outputs=slice(first_output, first_output + len(classes)),
    )
