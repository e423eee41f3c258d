"""`--dry-run`: all that a sweep would refuse at once, with nothing written or downloaded."""

import os
from pathlib import Path

from limpet.errors import FileError
from limpet.lab.sweeps.cluster import Cluster
from limpet.lab.sweeps.experiment import Experiment
from limpet.lab.sweeps.folder import SweepFolder
from limpet.lab.sweeps.schedule import Schedule
from limpet.lab.sweeps.sweeping import worker_count, workplace_for
from limpet.lab.user_code.importing import importing_from
from limpet.lab.values import explained


def check_sweep(
    experiment: Experiment,
    out: Path | None,
    *,
    workers: int | None,
    cluster: str | None,
    data_dir: Path | None,
    device: str | None,
) -> list[str]:
    """Takes the first step of each row's next run. Returns what there is to say of `out`."""
    from limpet.lab.runs.devices import device_of_worker, usable_device  # imports torch
    from limpet.lab.runs.rehearsal import Rehearsal

    count = worker_count(workers, cluster)
    workplace = workplace_for(experiment, data_dir, device)
    folder = None if out is None else SweepFolder(out)
    schedule = Schedule(experiment, {} if folder is None else folder.read_records())
    notes = [] if folder is None else _check_folder(folder, experiment, schedule)
    if not schedule.ready:
        return notes
    if cluster is None:
        names = dict.fromkeys(device_of_worker(workplace.device, each) for each in range(count))
        target, *_ = map(usable_device, names)
    else:
        Cluster(workplace, cluster).close()
        target = usable_device("cpu")
    rehearsal = Rehearsal(workplace.data, workplace.data_dir, target, is_remote=cluster is not None)
    first_runs = {schedule.names[run]: run for run in reversed(schedule.ready)}
    for name in [entry.name for entry in experiment.entries if entry.name in first_runs]:
        with explained(after=f" (For the method {name}.)"), importing_from(workplace.code_folder):
            rehearsal.first_step(first_runs[name])
    return notes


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
