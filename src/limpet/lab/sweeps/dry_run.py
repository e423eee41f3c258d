"""`--dry-run`: all that a sweep would refuse, found quickly with nothing written or downloaded."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from limpet.errors import FileError
from limpet.lab.benchmarks import Benchmark
from limpet.lab.benchmarks.loading import TaskSet, load_tasks, split_dataset
from limpet.lab.data.dataset import Dataset
from limpet.lab.runs.devices import device_of_worker, usable_device
from limpet.lab.runs.preparing import seeded_model, source_of
from limpet.lab.settings import Settings
from limpet.lab.sweeps.cluster import Cluster
from limpet.lab.sweeps.experiment import Experiment
from limpet.lab.sweeps.folder import SweepFolder
from limpet.lab.sweeps.jobs import RunContext
from limpet.lab.sweeps.schedule import Schedule
from limpet.lab.sweeps.sweeping import run_context, worker_count
from limpet.lab.training.sequence import TaskSequence
from limpet.lab.user_code.importing import importing_from
from limpet.lab.values import explained

# Of each data set that would be downloaded: an example's shape, training examples and classes.
_DOWNLOADS = {
    "mnist": ((784,), 60_000, 10),
    "cifar10": ((3, 32, 32), 50_000, 10),
    "cifar100": ((3, 32, 32), 50_000, 100),
}


def check_sweep(
    experiment: Experiment,
    out: Path | None,
    *,
    workers: int | None,
    cluster: str | None,
    data_dir: Path | None,
    device: str | None,
) -> list[str]:
    """Try a short run of each row that has runs to do. Returns notes on the folder `out`."""
    count = worker_count(workers, cluster)
    context = run_context(experiment, data_dir, device)
    folder = None if out is None else SweepFolder(out)
    schedule = Schedule(experiment, folder.read_records(experiment) if folder else {})
    notes = [] if folder is None else _check_folder(folder, experiment, schedule)
    if not schedule.ready:
        return notes
    if cluster is None:
        names = dict.fromkeys(device_of_worker(context.device, each) for each in range(count))
        target, *_ = map(usable_device, names)
    else:
        Cluster(context, cluster).close()
        target = usable_device("cpu")
    distinct: dict[Settings, Settings] = {}
    for run in schedule.ready:
        distinct.setdefault(replace(run, seed=0, strength=0), run)
    loaded: dict[object, TaskSet] = {}
    for run in distinct.values():
        row = f" (For the method {schedule.names[run]}.)"
        with explained(after=row), importing_from(context.code_folder):
            source = source_of(run, context.data)
            is_users = isinstance(source, Benchmark) and not source.cuts_dataset
            if is_users and cluster is not None:  # its data need not be on this machine
                continue
            if (key := run if is_users else (run.tasks, run.validation)) not in loaded:
                loaded = {key: _load(run, context, target, is_remote=cluster is not None)}
            _short_run(loaded[key], run, target)
    return notes


def _load(run: Settings, context: RunContext, device: torch.device, *, is_remote: bool) -> TaskSet:
    source = source_of(run, context.data)
    is_built_in = isinstance(source, Benchmark) and source.cuts_dataset
    if is_built_in and (is_remote or context.data_dir is None):
        assert isinstance(source, Benchmark)
        if source.dataset in _DOWNLOADS:
            return split_dataset(_placeholder(*_DOWNLOADS[source.dataset]), source, run, device)
    return load_tasks(source, run, context.data_dir, device)


def _placeholder(shape: tuple[int, ...], count: int, classes: int) -> Dataset:
    image = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    inputs, labels = np.broadcast_to(image, (count, *shape)), np.arange(count) % classes
    return Dataset(inputs, labels, inputs[:1000], labels[:1000], classes, scale=255.0)


def _short_run(loaded: TaskSet, run: Settings, device: torch.device) -> None:
    """One step, one consolidation and one step of the second task, each on one batch."""
    tasks = [task.first(max(run.batch_size, 2)) for task in loaded.tasks[:2]]
    short = replace(run, tasks=len(tasks), steps=1, epochs=None)
    with seeded_model(loaded, run, device) as model:
        TaskSequence(model, tasks, short, task_known=loaded.benchmark.task_known).learn()


def _check_folder(folder: SweepFolder, experiment: Experiment, schedule: Schedule) -> list[str]:
    path = folder.path.absolute()
    nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise FileError(
            f"Could not write to {folder.path}: {nearest} is no folder that can be written. "
            "Choose another with --out."
        )
    notes = [f"{damage} Its run counts as not done." for damage in folder.damaged]
    if folder.holds_other_than(experiment):
        notes.append(f"{folder.path} holds another experiment, whose file would be kept.")
    return [*notes, f"{schedule.kept:,} runs done, {schedule.left.total():,} to do."]
