"""A network with its optimizer and its methods: training on a task, and consolidating it."""

import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

import limpet
from limpet.errors import ExtensionError
from limpet.lab.benchmarks.examples import Batch
from limpet.lab.benchmarks.heads import mean_loss
from limpet.lab.methods import Method
from limpet.lab.methods.divergence import require_finite
from limpet.lab.methods.lesson import Lesson
from limpet.lab.methods.options import declared_options, read_options
from limpet.lab.methods.recipes import find_recipe
from limpet.lab.settings import Settings
from limpet.lab.training.optimizers import OPTIMIZERS, SCHEDULES, Optimizer
from limpet.lab.training.rotation import RotatedOptimizer

_SECONDS_BETWEEN_REPORTS = 0.25


class Learner:
    def __init__(self, model: nn.Module, settings: Settings) -> None:
        self._model, self._settings = model, settings
        recipe = find_recipe(settings.method)
        strengths = recipe.strengths(settings)
        self.methods = [
            self._started(part, place, strengths.get(name, 0.0))
            for place, (name, part) in enumerate(recipe.parts.items())
        ]
        self.replays = any(method.replays for method in self.methods)
        self._parameters: list[Tensor] = [each for each in model.parameters() if each.requires_grad]
        self._optimizer = self._fresh_optimizer()

    @property
    def penalty(self) -> limpet.Penalty | None:
        return self.methods[-1].penalty

    @property
    def consolidates(self) -> bool:
        return any(
            each.penalty is not None or each.overrides("consolidate") for each in self.methods
        )

    def train(self, lesson: Lesson, report: Callable[[float], None]) -> None:
        """Learn one task. `report` hears the part that is done, a few times a second."""
        next_report = time.monotonic() + _SECONDS_BETWEEN_REPORTS
        for step in self.steps(lesson):
            if time.monotonic() > next_report:
                # Weights never recover from a NaN, so when we look does not change the record.
                require_finite(self._parameters, "weights")
                report(step / lesson.steps)
                next_report = time.monotonic() + _SECONDS_BETWEEN_REPORTS
        require_finite(self._parameters, "weights")
        for method in self.methods:
            method.end_task(lesson)

    def steps(self, lesson: Lesson) -> Iterator[int]:
        """Take the task's steps, and give each one's number once it is taken."""
        settings = self._settings
        if settings.restart_optimizer:
            self._optimizer = self._fresh_optimizer()
        schedule = SCHEDULES[settings.schedule]
        rate = settings.rate if lesson.index else settings.first_rate or settings.rate
        self._model.train()
        for method in self.methods:
            method.start_task(lesson)
        for step, batch in enumerate(islice(self._batches(lesson), lesson.steps)):
            self._step(lesson, batch, rate * schedule(step / lesson.steps))
            yield step

    def consolidate(self, lesson: Lesson) -> None:
        for method in self.methods:
            method.consolidate(lesson)

    def state_bytes(self) -> int:
        return sum(
            int(each.state_bytes()) + (0 if each.penalty is None else each.penalty.state_bytes)
            for each in self.methods
        )

    def _fresh_optimizer(self) -> Optimizer | RotatedOptimizer:
        if self.methods[-1].rotates and self.penalty is not None:
            trained = {n: each for n, each in self._model.named_parameters() if each.requires_grad}
            return RotatedOptimizer(trained, self.penalty.terms(), self._settings)
        return OPTIMIZERS[self._settings.optimizer](self._parameters, self._settings)

    def _started(self, part: type[Method], place: int, strength: float) -> Method:
        settings, method = self._settings, part()
        method.model, method.settings, method.strength = self._model, settings, strength
        method.options = read_options(declared_options(part), dict(settings.options or ()))
        method.optimizer = lambda: self._optimizer.as_torch()
        # A stream each, so that a method draws the same with a penalty beside it as without.
        stream = 2 if part.overrides("estimator") else 3 + place
        method.generator = torch.Generator().manual_seed(settings.seed + stream)
        if (estimator := method.estimator()) is not None:
            method.penalty = limpet.Penalty(
                self._model,
                estimator,
                strength=strength,
                decay=settings.decay,
                anchors=settings.anchors,
                calibrate=settings.calibrate,
            )
        method.start()
        return method

    def _batches(self, lesson: Lesson) -> Iterable[Batch]:
        batch_norm = any(isinstance(layer, _BatchNorm) for layer in self._model.modules())
        usual = lesson.shuffled(never_alone=batch_norm)
        batches: Iterable[Batch] = usual
        for method in self.methods:
            batches = method.batches(lesson, batches)
            if not isinstance(batches, Iterable):
                raise _returned(method, "batches", batches, "batches of (inputs, labels)")
        return batches if batches is usual or self.replays else self._of_one_task(batches, lesson)

    def _of_one_task(self, batches: Iterable[Batch], lesson: Lesson) -> Iterator[Batch]:
        for inputs, labels in batches:
            if labels.min() < lesson.heads[0].start:
                raise ExtensionError(
                    f"The batches of {self._settings.method} hold examples of earlier tasks, whose "
                    "outputs are not in the training softmax. Give its class `replays = True`."
                )
            yield inputs, labels

    def _step(self, lesson: Lesson, batch: Batch, rate: float) -> None:
        settings, (inputs, labels) = self._settings, batch
        outputs = self._model(inputs)
        loss = mean_loss(outputs, labels, lesson.heads, settings.label_smoothing)
        for method in self.methods:
            if (added := method.added_loss(lesson, inputs, labels, outputs)) is not None:
                if added.numel() != 1 if isinstance(added, Tensor) else added != 0:
                    raise _returned(method, "added_loss", added, "a scalar tensor, or None")
                loss = loss + added
        loss.backward()
        for method in self.methods:
            method.after_backward()
        for method in self.methods:
            if (penalty := method.penalty) is not None and penalty.tasks:
                if penalty.strength > 0:
                    penalty.backward()
                if settings.damping is not None:
                    penalty.precondition(settings.damping)
        if settings.clip_norm is not None:
            nn.utils.clip_grad_norm_(self._parameters, settings.clip_norm)
        self._optimizer.step(rate)
        for method in self.methods:
            method.after_step()


def _returned(method: Method, hook: str, found: object, wanted: str) -> ExtensionError:
    what = f"the shape {tuple(found.shape)}" if isinstance(found, Tensor) else f"{found!r:.80}"
    return ExtensionError(f"{type(method).__name__}.{hook} returned {what}. Return {wanted}.")
