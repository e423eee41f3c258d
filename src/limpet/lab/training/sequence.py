"""Learning a sequence of tasks: train, score, consolidate, and on to the next."""

import math
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from limpet.lab.benchmarks.tasks import Task
from limpet.lab.methods import METHODS
from limpet.lab.records import Outcome
from limpet.lab.settings import Settings
from limpet.lab.training.batches import mixed, shuffled
from limpet.lab.training.denormals import without_denormals
from limpet.lab.training.divergence import Diverged
from limpet.lab.training.heads import ALL_OUTPUTS, training_heads
from limpet.lab.training.learner import Learner
from limpet.lab.training.scoring import score_tasks


def learn_sequence(
    model: nn.Module,
    tasks: Sequence[Task],
    settings: Settings,
    *,
    task_known: bool,
    progress: Callable[[float], None],
) -> Outcome:
    """Train `model` on the tasks in turn. It knows nothing of where either came from."""
    learner = Learner(model, settings)
    outcome = Outcome(curvature=learner.curvature_description)
    replays = METHODS[settings.method].replays
    batch_norm = any(isinstance(layer, _BatchNorm) for layer in model.modules())
    test_heads = [task.outputs if task_known else ALL_OUTPUTS for task in tasks]
    # Two streams, so that an estimator's draws do not change the batches that follow.
    batch_draws = torch.Generator().manual_seed(settings.seed + 1)
    curvature_draws = torch.Generator().manual_seed(settings.seed + 2)

    @contextmanager
    def timed(phase: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            outcome.seconds[phase] += time.perf_counter() - start

    def learn(index: int, heartbeat: Callable[[], None]) -> None:
        def report(done: float) -> None:
            heartbeat()
            progress((index + done) / len(tasks))

        task = tasks[index]
        in_training = tasks[: index + 1] if replays else [task]
        heads = training_heads(in_training, settings.train_classes, task_known)
        steps = settings.steps or (settings.epochs or 0) * math.ceil(
            len(task.train) / settings.batch_size
        )
        with timed("training"):
            if replays:
                batches = mixed(
                    [each.train for each in in_training], settings.batch_size, batch_draws
                )
            else:
                data = task.train.take(slice(None))
                batches = shuffled(data, settings.batch_size, batch_draws, never_alone=batch_norm)
            learner.train(batches, steps, heads, report)
        with timed("scoring"):
            tests = [each.test for each in tasks]
            outcome.accuracy.append(score_tasks(model, tests, test_heads, index, settings))
            if settings.validation > 0:
                held_out = [each.validation for each in tasks]
                row = score_tasks(model, held_out, test_heads, index, settings)
                outcome.validation_accuracy.append(row)
        if learner.penalty is not None and index < len(tasks) - 1:
            with timed("curvature"):
                learner.consolidate(data, heads[0], curvature_draws, heartbeat)
        report(1.0)

    def learn_all(heartbeat: Callable[[], None]) -> None:
        for index in range(len(tasks)):
            try:
                learn(index, heartbeat)
            except Diverged as blow_up:
                outcome.divergence = f"Task {index + 1}: {blow_up}"
                return

    with warnings.catch_warnings(record=True) as caught, timed("total"):
        warnings.simplefilter("always", UserWarning)
        without_denormals(learn_all)
    outcome.warnings = list(dict.fromkeys(str(warning.message) for warning in caught))
    if learner.penalty is not None:
        outcome.state_bytes = learner.penalty.state_bytes
        outcome.penalty = learner.penalty.describe()
    return outcome
