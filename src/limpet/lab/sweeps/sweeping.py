"""Running an experiment until every run has a record or has failed."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from limpet.errors import BadValueError
from limpet.lab import terminal
from limpet.lab.benchmarks.finding import find_benchmark
from limpet.lab.settings import Settings
from limpet.lab.sweeps.cluster import Cluster
from limpet.lab.sweeps.display import run_line
from limpet.lab.sweeps.experiment import Experiment
from limpet.lab.sweeps.folder import SweepFolder
from limpet.lab.sweeps.forecast import Forecast, time_left
from limpet.lab.sweeps.jobs import Failure, RunContext, Workers
from limpet.lab.sweeps.local import Processes, ThisProcess
from limpet.lab.sweeps.reading import read_for_folder
from limpet.lab.sweeps.results import Results, read_results
from limpet.lab.sweeps.schedule import Schedule
from limpet.lab.user_code.importing import importing_from
from limpet.lab.values import Count, checked

_WORKERS = Annotated[Count, Field(le=1024)]


def sweep(
    experiment: Experiment | str | Path | Mapping[str, Any],
    out: str | Path,
    *,
    workers: int | None = None,
    cluster: str | None = None,
    data_dir: str | Path | None = None,
    device: str | None = None,
) -> Results:
    """Do the runs that have no record in the folder `out` yet, with progress on standard error.

    `experiment` is anything that `read_experiment` takes, or its result. Several `workers` are
    spawned processes, so a script must then call this under `if __name__ == "__main__":`.
    A run that fails raises nothing: it counts in the results' `missing`.
    """
    count = worker_count(workers, cluster)
    experiment = read_for_folder(experiment, {}, out)
    context = run_context(experiment, data_dir, device)
    folder = SweepFolder(out)
    schedule = Schedule(experiment, folder.read_records(experiment))
    if schedule.ready and cluster is None:
        _check_context(context, experiment)
        context = replace(context, checkpoint_of=folder.checkpoint_of)
    folder.remove_partials()
    if (kept := folder.write_experiment(experiment)) is not None:
        _say(f"{folder.path} held another experiment. It is kept as {kept.name}, with its runs.")
    for damage in folder.damaged:
        _say(f"{damage} Its run counts as not done.")
    _say(f"{experiment.title}: {schedule.kept:,} runs done, {schedule.left.total():,} to do.")
    if schedule.ready:
        with closing(_start_workers(context, count, cluster)) as started:
            _run_all(schedule, started, folder)
    return read_results(out)


def worker_count(workers: int | None, cluster: str | None) -> int:
    if workers is not None and cluster is not None:
        raise BadValueError("Give --workers or --cluster, not both: a cluster has its own workers.")
    return 1 if workers is None else checked("workers", _WORKERS, workers)


def run_context(
    experiment: Experiment, data_dir: str | Path | None, device: str | None
) -> RunContext:
    return RunContext(
        data=experiment.data,
        data_dir=None if data_dir is None else Path(data_dir).expanduser().absolute(),
        code_folder=experiment.code_folder,
        device=device or experiment.device,
    )


def _check_context(context: RunContext, experiment: Experiment) -> None:
    """Fail once on what would fail every run, and download once what every worker needs."""
    from limpet.lab.data import DATASETS
    from limpet.lab.runs.devices import AUTOMATIC, device_of_worker, usable_device

    # Trying a GPU takes memory on it, so those that torch itself has found are not tried.
    if context.device != AUTOMATIC:
        usable_device(device_of_worker(context.device, 0))
    if experiment.data is None:
        with importing_from(experiment.code_folder):
            dataset = find_benchmark(experiment.benchmark).benchmark.dataset
        if dataset:
            DATASETS[dataset](context.data_dir)


def _start_workers(context: RunContext, count: int, address: str | None) -> Workers:
    if address is None:
        return ThisProcess(context) if count == 1 else Processes(context, count)
    cluster = Cluster(context, address)
    _say(f"Workers on the cluster: {cluster.size()}. More may join at any time.")
    return cluster


def _run_all(schedule: Schedule, workers: Workers, folder: SweepFolder) -> None:
    forecast = Forecast(schedule)
    under_way = 0
    with terminal.progress_bar() as show:

        def progress(settings: Settings, done: float) -> None:
            forecast.advance(settings, done)
            show(forecast.part_done, time_left(forecast.seconds_left()))

        while schedule.ready or under_way:
            while schedule.ready and workers.has_room():
                workers.start(schedule.ready.popleft())
                under_way += 1
            for settings, result in workers.collect(progress):
                under_way -= 1
                line = run_line(schedule.entries[schedule.names[settings]], settings, result)
                if isinstance(result, Failure):
                    line += f" See {folder.write_failure(settings, result)}"
                    schedule.end(settings, None)
                else:
                    folder.write_record(settings, result)
                    schedule.end(settings, result)
                forecast.end(settings)
                left = time_left(forecast.seconds_left())
                show(forecast.part_done, left)
                _say(f"[{forecast.ended}/{forecast.total}, {left}] {line}")


def _say(line: str) -> None:
    terminal.console(stderr=True).print(line, soft_wrap=True)
