"""One run of a benchmark, from its settings to its record."""

from collections.abc import Callable
from pathlib import Path

from limpet.lab.benchmarks import BENCHMARKS
from limpet.lab.benchmarks.own_data import OwnData
from limpet.lab.records import Record, make_record
from limpet.lab.settings import Settings


def run(
    settings: Settings,
    *,
    data: OwnData | None = None,
    data_dir: str | Path | None = None,
    device: str = "cpu",
    progress: Callable[[float], None] | None = None,
) -> Record:
    """Run a benchmark and return its record. A blow-up is a record too, not an error.

    `data` is the user's own, if the settings were resolved for it. Other data is read from
    `data_dir`, or downloaded once into the user's cache. `progress` is called from another thread,
    a few times a second, with the part of the run that is done.
    """
    # Here, so that importing the lab to list or resolve settings does not wait for torch.
    import torch

    from limpet.lab.benchmarks.tasks import make_tasks, task_per_dataset
    from limpet.lab.data import DATASETS
    from limpet.lab.networks.built_in import network_for
    from limpet.lab.networks.own_model import build_own_model
    from limpet.lab.runs.devices import explaining_lack_of_memory, usable_device
    from limpet.lab.training.sequence import learn_sequence

    target = usable_device(device)
    if settings.data != (None if data is None else data.digest):
        raise ValueError("Give `run`, as data=, the OwnData that these settings were resolved for.")
    if data is None:
        benchmark = BENCHMARKS[settings.benchmark]
        folder = None if data_dir is None else Path(data_dir).expanduser()
        datasets = [DATASETS[benchmark.dataset](folder)]
    else:
        benchmark, datasets = data.benchmark, data.load()
    if len(datasets) == 1:
        tasks, outputs = make_tasks(datasets[0], benchmark, settings, target), datasets[0].classes
    else:
        tasks = task_per_dataset(datasets, benchmark, settings, target)
        outputs = tasks[-1].outputs.stop
    sample = tasks[0].train.take(slice(2))[0]
    gpus = [target] if target.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus), explaining_lack_of_memory():
        torch.default_generator.manual_seed(settings.seed)
        for gpu in gpus:  # a user's model may draw there, for dropout
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(settings.seed)
        if settings.model is None:
            model = network_for(benchmark.network, sample.shape[1:], settings.hidden, outputs)
            model.to(target)
        else:
            model = build_own_model(settings.model, settings, sample, outputs)
        outcome = learn_sequence(
            model,
            tasks,
            settings,
            task_known=benchmark.scenario == "task-incremental",
            progress=progress or (lambda done: None),
        )
    return make_record(
        settings,
        outcome,
        scenario=benchmark.scenario,
        classes=[task.classes for task in tasks],
        device=target.type,
        threads=torch.get_num_threads(),
    )
