"""One run of a benchmark, from its settings to its record."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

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

    from limpet.lab.benchmarks.loading import load_course
    from limpet.lab.networks.features import as_features
    from limpet.lab.runs.devices import explaining_lack_of_memory, usable_device
    from limpet.lab.runs.preparing import seeded_model, source_of
    from limpet.lab.training.sequence import learn_sequence

    target = usable_device(device)
    folder = None if data_dir is None else Path(data_dir).expanduser()
    source, convert = source_of(settings, data), partial(as_features, settings, target)
    with explaining_lack_of_memory():
        course = load_course(source, settings, folder, target, convert)
    with seeded_model(course, settings, target) as model:
        outcome = learn_sequence(
            model,
            course.tasks,
            settings,
            task_known=course.benchmark.scenario == "task-incremental",
            progress=progress or (lambda done: None),
        )
    return make_record(
        settings,
        outcome,
        scenario=course.benchmark.scenario,
        classes=[task.classes for task in course.tasks],
        device=target.type,
        threads=torch.get_num_threads(),
    )
