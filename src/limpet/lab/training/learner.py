"""A network with its optimizer and penalty: training on a task, and consolidating it."""

import re
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

import limpet
from limpet.lab.benchmarks.tasks import Batch
from limpet.lab.methods import METHODS
from limpet.lab.methods.synaptic_intelligence import PathIntegral
from limpet.lab.settings import Settings
from limpet.lab.training.divergence import Diverged, require_finite
from limpet.lab.training.heads import mean_loss, restrict
from limpet.lab.training.optimizers import OPTIMIZERS, SCHEDULES

_SECONDS_BETWEEN_REPORTS = 0.25
# How the library refuses a network that has overflowed or died. Its other refusals are about the
# model or the settings, and stay errors.
_BLOWN_UP = re.compile("NaN or infinity|momentum is zero|cannot be calibrated")


class Learner:
    def __init__(self, model: nn.Module, settings: Settings) -> None:
        self._model = model
        self._settings = settings
        self._method = METHODS[settings.method]
        self._parameters: list[Tensor] = [each for each in model.parameters() if each.requires_grad]
        self._optimizer = OPTIMIZERS[settings.optimizer](self._parameters, settings)
        self._path = (
            PathIntegral(model, settings.si_damping) if self._method.integrates_path else None
        )
        self._tasks_trained = 0
        self.penalty: limpet.Penalty | None = None
        self.curvature_description: str | None = None
        if self._method.estimator is not None:
            estimator = self._method.estimator(settings)
            self.curvature_description = (self._path or estimator).describe()
            self.penalty = limpet.Penalty(
                model,
                estimator,
                strength=settings.strength,
                decay=settings.decay,
                anchors=settings.anchors,
                calibrate=settings.calibrate,
            )

    def train(
        self,
        batches: Iterable[Batch],
        steps: int,
        heads: Sequence[slice],
        report: Callable[[float], None],
    ) -> None:
        """Learn one task. `report` hears the part that is done, a few times a second."""
        model, settings, path = self._model, self._settings, self._path
        if settings.restart_optimizer:
            self._optimizer = OPTIMIZERS[settings.optimizer](self._parameters, settings)
        schedule = SCHEDULES[settings.schedule]
        penalty = self.penalty if self.penalty is not None and self.penalty.tasks else None
        rate = settings.rate if self._tasks_trained else settings.first_rate or settings.rate
        self._tasks_trained += 1
        next_report = time.monotonic() + _SECONDS_BETWEEN_REPORTS
        model.train()
        for step, (inputs, labels) in enumerate(islice(batches, steps)):
            mean_loss(model(inputs), labels, heads, settings.label_smoothing).backward()
            if path is not None:
                path.before_step()
            if penalty is not None and settings.strength > 0:
                penalty.backward()
            if penalty is not None and settings.damping is not None:
                penalty.precondition(settings.damping)
            if settings.clip_norm is not None:
                nn.utils.clip_grad_norm_(self._parameters, settings.clip_norm)
            self._optimizer.step(rate * schedule(step / steps))
            if path is not None:
                path.after_step()
            if time.monotonic() > next_report:
                # Weights never recover from a NaN, so when we look does not change the record.
                require_finite(self._parameters, "weights")
                report(step / steps)
                next_report = time.monotonic() + _SECONDS_BETWEEN_REPORTS
        require_finite(self._parameters, "weights")

    def consolidate(
        self, data: Batch, head: slice, generator: torch.Generator, heartbeat: Callable[[], None]
    ) -> None:
        """Add the task just learned to the penalty, if there is one."""
        if self.penalty is None:
            return

        def forward(model: nn.Module, batch: Any) -> Batch:
            heartbeat()
            inputs, labels = batch
            return restrict(model(inputs), labels, head)

        size = self._settings.curvature_batch_size
        batches = list(zip(data[0].split(size), data[1].split(size), strict=True))
        try:
            if self._path is not None:
                importances = self._path.finish_task()
                self.penalty.add(importances, batches=batches, forward=forward, generator=generator)
            else:
                optimizer = self._optimizer.as_torch() if self._method.reads_optimizer else None
                self.penalty.consolidate(
                    batches, forward=forward, optimizer=optimizer, generator=generator
                )
        except ValueError as error:
            if _BLOWN_UP.search(str(error)):
                raise Diverged(str(error)) from error
            raise
