"""One run of a benchmark, from its settings to its record."""

from collections.abc import Callable
from pathlib import Path

from limpet.lab.benchmarks import BENCHMARKS
from limpet.lab.records import Record, make_record
from limpet.lab.settings import Settings


def run(
    settings: Settings,
    *,
    data_dir: str | Path | None = None,
    device: str = "cpu",
    progress: Callable[[float], None] | None = None,
) -> Record:
    """Run a benchmark and return its record. A blow-up is a record too, not an error.

    Without `data_dir`, data is downloaded once into the user's cache. `progress` is called from
    another thread, a few times a second, with the part of the run that is done.
    """
    # Here, so that importing the lab to list or resolve settings does not wait for torch.
    import torch

    from limpet.lab.data import DATASETS
    from limpet.lab.devices import usable_device
    from limpet.lab.models import NETWORKS
    from limpet.lab.sequence import learn_sequence
    from limpet.lab.tasks import make_tasks

    target = usable_device(device)
    benchmark = BENCHMARKS[settings.benchmark]
    dataset = DATASETS[benchmark.dataset](None if data_dir is None else Path(data_dir).expanduser())
    tasks = make_tasks(dataset, benchmark, settings, target)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        build = NETWORKS[benchmark.network]
        model = build(dataset.train_inputs.shape[1], settings.hidden, dataset.classes).to(target)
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
