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
    checkpoint: str | Path | None = None,
) -> Record:
    """Run a benchmark and return its record. A run that diverges gives a record too.

    `data` is the user's own, if the settings were resolved for it. Other data is read from
    `data_dir`, or downloaded once into the user's cache. `progress` is called from another thread,
    a few times a second, with the part of the run that is done. The run saves its state to the
    file `checkpoint` as it goes, resumes from it with the same result, and deletes it at the end.
    """
    # Here, so that importing the lab to list or resolve settings does not wait for torch.
    import torch

    from limpet.lab.benchmarks.loading import load_tasks
    from limpet.lab.networks.features import as_features
    from limpet.lab.runs.devices import explaining_lack_of_memory, usable_device
    from limpet.lab.runs.preparing import seeded_model, source_of
    from limpet.lab.training.checkpoint import Checkpoint
    from limpet.lab.training.sequence import TaskSequence

    target = usable_device(device)
    folder = None if data_dir is None else Path(data_dir).expanduser()
    file = None if checkpoint is None else Path(checkpoint).expanduser()
    saver = None if file is None else Checkpoint(file, settings)
    source, convert = source_of(settings, data), partial(as_features, settings, target)
    with explaining_lack_of_memory():
        task_set = load_tasks(source, settings, folder, target, convert)
    with seeded_model(task_set, settings, target) as model:
        outcome = TaskSequence(
            model,
            task_set.tasks,
            settings,
            task_known=task_set.benchmark.task_known,
            progress=progress,
            checkpoint=saver,
        ).learn()
    scenario = task_set.benchmark.scenario
    shares_outputs = settings.train_classes == "all" or scenario == "domain-incremental"
    if outcome.penalty and settings.is_linear and not shares_outputs:
        outcome.warnings.append(
            "Each task trains only its own rows of one linear layer, so the penalty has nothing to "
            'protect. Give the head `hidden` layers, or set train_classes to "all".'
        )
    if saver is not None:
        saver.remove()
    return make_record(
        settings,
        outcome,
        scenario=scenario,
        classes=[task.classes for task in task_set.tasks],
        device=target.type,
        threads=torch.get_num_threads(),
    )
