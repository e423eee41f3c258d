"""Learning a sequence of tasks: train, score, consolidate, and on to the next."""

import json
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch import nn

from limpet.errors import DegenerateError, StatisticsMovedWarning
from limpet.lab.benchmarks.examples import Batch
from limpet.lab.benchmarks.heads import ALL_OUTPUTS
from limpet.lab.benchmarks.tasks import Task
from limpet.lab.methods.experience import Experience
from limpet.lab.records import Outcome
from limpet.lab.settings import Settings
from limpet.lab.training.checkpoint import Checkpoint, Generators
from limpet.lab.training.denormals import without_denormals
from limpet.lab.training.learner import Learner
from limpet.lab.training.scoring import score_tasks, score_untrained
from limpet.support.headers import nested, part

_SECONDS_BETWEEN_REPORTS = 0.25


class TaskSequence:
    """Trains `model` on the tasks in turn. With a checkpoint, it goes on from the saved step."""

    def __init__(
        self,
        model: nn.Module,
        tasks: Sequence[Task],
        settings: Settings,
        *,
        task_known: bool,
        progress: Callable[[float], None] | None = None,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self._model, self._tasks, self._settings = model, tasks, settings
        self._task_known, self._progress = task_known, progress or (lambda done: None)
        self._learner = Learner(model, settings)
        self._checkpoint = checkpoint if self._learner.is_resumable else None
        self._outcome = Outcome(test_examples=[len(task.test) for task in tasks])
        self._batch_draws = torch.Generator().manual_seed(settings.seed + 1)
        own = [self._batch_draws, *(method.generator for method in self._learner.methods)]
        self._generators = Generators(own, tasks)

    def learn(self) -> Outcome:
        with warnings.catch_warnings(record=True) as self._caught:
            warnings.simplefilter("always", UserWarning)
            # The published protocols let batch norm's statistics follow the new task.
            warnings.simplefilter("ignore", StatisticsMovedWarning)
            without_denormals(self._learn_all)
        learner, outcome = self._learner, self._outcome
        outcome.state_bytes = learner.state_bytes()
        descriptions = [str(method.describe()) for method in learner.methods]
        outcome.description = " ".join(f"{each.rstrip('.')}." for each in descriptions if each)
        if learner.penalty is not None:
            outcome.curvature, outcome.penalty = descriptions[-1], learner.penalty.describe()
            if learner.penalty.tasks == 0 and len(outcome.accuracy) > 1:
                outcome.warnings.append(
                    f"The penalty of {self._settings.method} never held a task, so it had no "
                    "effect. Its `consolidate` should call `super().consolidate(experience)`."
                )
        return outcome

    def _learn_all(self, check_cancelled: Callable[[], None]) -> None:
        saved = self._checkpoint.saved if self._checkpoint else {}
        if saved:
            self._outcome = Outcome(**json.loads(saved["outcome"]))
        self._clock = time.perf_counter()
        for index in range(len(self._outcome.accuracy), len(self._tasks)):
            experience = Experience(
                self._tasks[: index + 1],
                self._settings,
                self._batch_draws,
                check_cancelled,
                task_known=self._task_known,
                replays=self._learner.replays,
            )
            try:
                self._learn(experience, saved, check_cancelled)
            except DegenerateError as error:  # a result, unlike a wrong model or setting
                self._outcome.divergence = f"Task {index + 1}: {error}"
                self._log("training")
                return
            saved = {}

    def _learn(
        self, experience: Experience, saved: Mapping[str, Any], check_cancelled: Callable[[], None]
    ) -> None:
        model, tasks, settings, outcome = self._model, self._tasks, self._settings, self._outcome
        tests = [task.test for task in tasks]
        heads = [task.outputs if self._task_known else ALL_OUTPUTS for task in tasks]
        if experience.index == 0 and settings.score_unseen and not saved:
            outcome.untrained_accuracy = score_untrained(model, tests, heads, settings)
            self._log("scoring")
        self._train(experience, saved, check_cancelled)
        self._log("training")
        outcome.accuracy.append(score_tasks(model, tests, heads, experience.index, settings))
        if settings.validation > 0:
            held_out = [task.validation for task in tasks]
            row = score_tasks(model, held_out, heads, experience.index, settings)
            outcome.validation_accuracy.append(row)
        self._log("scoring")
        if self._learner.consolidates and not experience.is_last:
            self._learner.consolidate(experience)
            self._log("curvature")
        check_cancelled()
        self._progress((experience.index + 1) / len(tasks))

    def _train(
        self, experience: Experience, saved: Mapping[str, Any], check_cancelled: Callable[[], None]
    ) -> None:
        learner = self._learner
        at_start = part("at start", saved) or self._generators.state_dict()
        batches = self._resume(experience, saved) if saved else learner.start_task(experience)
        steps = int(saved.get("steps", 0))

        def state() -> dict[str, Any]:
            self._log("training")
            return {
                "steps": str(steps),
                "outcome": json.dumps(vars(self._outcome)),
                **nested("learner", learner.state_dict()),
                **nested("at start", at_start),
                **nested("generators", self._generators.state_dict()),
            }

        next_report = time.monotonic() + _SECONDS_BETWEEN_REPORTS
        for batch in batches:
            learner.step(experience, batch, steps)
            steps += 1
            if time.monotonic() > next_report:
                # Weights never recover from a NaN, so when we look does not change the record.
                learner.require_finite()
                check_cancelled()
                self._progress((experience.index + steps / experience.steps) / len(self._tasks))
                if self._checkpoint:
                    self._checkpoint.save_if_due(state)
                next_report = time.monotonic() + _SECONDS_BETWEEN_REPORTS
        learner.end_task(experience)

    def _resume(self, experience: Experience, saved: Mapping[str, Any]) -> Iterator[Batch]:
        """An iterator can't be saved, so the task's batches are drawn again up to the step."""
        state = part("learner", saved)
        self._learner.load_state_dict(state, optimizer=False)  # which may be made from a penalty
        self._generators.load_state_dict(part("at start", saved))
        batches = self._learner.start_task(experience)
        for _ in islice(batches, int(saved["steps"])):
            pass
        self._learner.load_state_dict(state)
        self._generators.load_state_dict(part("generators", saved))
        return batches

    def _log(self, phase: str) -> None:
        """Add the time and the warnings since the last call to the outcome."""
        outcome, now = self._outcome, time.perf_counter()
        for key in (phase, "total"):
            outcome.seconds[key] += now - self._clock
        self._clock = now
        messages = [*outcome.warnings, *(str(warning.message) for warning in self._caught)]
        outcome.warnings = list(dict.fromkeys(messages))
