"""From a benchmark to the tasks of one run."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from limpet.errors import BadValueError, ExtensionError
from limpet.lab.benchmarks import Benchmark
from limpet.lab.benchmarks.own_data import OwnData
from limpet.lab.benchmarks.tasks import Task, make_tasks, task_per_dataset
from limpet.lab.data import DATASETS
from limpet.lab.data.dataset import Dataset
from limpet.lab.data.own import read_own
from limpet.lab.data.seeding import seeded
from limpet.lab.data.sources import as_source
from limpet.lab.settings import Settings


class TaskSet(NamedTuple):
    benchmark: Benchmark
    tasks: list[Task]
    outputs: int
    """Of the network: one for every class of every task."""
    dataset: Dataset
    """That of the first task. The others' inputs have the same form."""


def load_tasks(
    source: Benchmark | OwnData,
    settings: Settings,
    data_dir: Path | None,
    device: torch.device,
    convert: Callable[[list[Dataset]], list[Dataset]] = list,
) -> TaskSet:
    """`convert` may replace the data sets, unless the tasks are to permute their inputs."""
    if isinstance(source, OwnData):
        benchmark, datasets = source.benchmark, source.load()
    elif source.cuts_dataset:
        benchmark, datasets = source, [DATASETS[source.dataset](data_dir)]
    else:
        datasets = _users_datasets(source, settings, data_dir)
        return _one_task_each(convert(datasets), source, settings, device)
    if len(datasets) > 1:
        return _one_task_each(convert(datasets), benchmark, settings, device)
    if benchmark.classes_per_task is not None:
        datasets = convert(datasets)
    return split_dataset(datasets[0], benchmark, settings, device)


def split_dataset(
    dataset: Dataset, benchmark: Benchmark, settings: Settings, device: torch.device
) -> TaskSet:
    tasks = make_tasks(dataset, benchmark, settings, device)
    return TaskSet(benchmark, tasks, dataset.classes, dataset)


def _one_task_each(
    datasets: Sequence[Dataset], benchmark: Benchmark, settings: Settings, device: torch.device
) -> TaskSet:
    tasks = task_per_dataset(datasets, benchmark, settings, device)
    return TaskSet(benchmark, tasks, tasks[-1].outputs.stop, datasets[0])


def _users_datasets(
    benchmark: Benchmark, settings: Settings, data_dir: Path | None
) -> list[Dataset]:
    with seeded(settings.seed):  # or methods would meet different tasks
        made = benchmark.tasks(settings, data_dir)
        if isinstance(made, Mapping | str) or not isinstance(made, Iterable):
            raise ExtensionError(
                f"`tasks` of {settings.benchmark} returned a {type(made).__name__}. Return a list "
                "with the data of each task, such as {'x': inputs, 'y': labels}."
            )
        sources = list(made)
    if len(sources) < settings.tasks:
        raise BadValueError(
            f"{settings.benchmark} has only {len(sources)} tasks, but tasks is {settings.tasks}. "
            "Ask for fewer."
        )
    datasets, _, remarks = read_own(list(map(as_source, sources)), (), benchmark.scenario)
    for remark in remarks:
        warnings.warn(remark, stacklevel=1)
    return datasets
