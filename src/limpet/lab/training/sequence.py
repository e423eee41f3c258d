"""Learning a sequence of tasks: train, score, consolidate, and on to the next."""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from limpet.errors import DegenerateError, StatisticsMovedWarning
from limpet.lab.benchmarks.heads import ALL_OUTPUTS
from limpet.lab.benchmarks.tasks import Task
from limpet.lab.methods.lesson import Lesson
from limpet.lab.records import Outcome
from limpet.lab.settings import Settings
from limpet.lab.training.denormals import without_denormals
from limpet.lab.training.learner import Learner
from limpet.lab.training.scoring import score_tasks, score_untrained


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
    tests = [task.test for task in tasks]
    test_heads = [task.outputs if task_known else ALL_OUTPUTS for task in tasks]
    outcome = Outcome(test_examples=list(map(len, tests)))
    batch_draws = torch.Generator().manual_seed(settings.seed + 1)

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

        if index == 0 and settings.score_unseen:
            with timed("scoring"):
                outcome.untrained_accuracy = score_untrained(model, tests, test_heads, settings)
        lesson = Lesson(
            tasks[: index + 1],
            settings,
            batch_draws,
            heartbeat,
            task_known=task_known,
            replays=learner.replays,
        )
        with timed("training"):
            learner.train(lesson, report)
        with timed("scoring"):
            outcome.accuracy.append(score_tasks(model, tests, test_heads, index, settings))
            if settings.validation > 0:
                held_out = [each.validation for each in tasks]
                row = score_tasks(model, held_out, test_heads, index, settings)
                outcome.validation_accuracy.append(row)
        if learner.consolidates and not lesson.is_last:
            with timed("curvature"):
                learner.consolidate(lesson)
        report(1.0)

    def learn_all(heartbeat: Callable[[], None]) -> None:
        for index in range(len(tasks)):
            try:
                learn(index, heartbeat)
            # A network that has overflowed or died. Other refusals are of the model or settings.
            except DegenerateError as blow_up:
                outcome.divergence = f"Task {index + 1}: {blow_up}"
                return

    with warnings.catch_warnings(record=True) as caught, timed("total"):
        warnings.simplefilter("always", UserWarning)
        # The published protocols let batch norm's statistics follow the new task.
        warnings.simplefilter("ignore", StatisticsMovedWarning)
        without_denormals(learn_all)
    outcome.warnings = list(dict.fromkeys(str(warning.message) for warning in caught))
    outcome.state_bytes = learner.state_bytes()
    descriptions = [str(method.describe()) for method in learner.methods]
    outcome.description = " ".join(f"{each.rstrip('.')}." for each in descriptions if each)
    if learner.penalty is not None:
        outcome.curvature, outcome.penalty = descriptions[-1], learner.penalty.describe()
        if learner.penalty.tasks == 0 and len(outcome.accuracy) > 1:
            outcome.warnings.append(
                f"The penalty of {settings.method} never held a task, so it had no effect. Its "
                "`consolidate` should call `super().consolidate(lesson)`."
            )
    return outcome
