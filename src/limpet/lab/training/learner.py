"""A network with its optimizer and its methods: training on a task, and consolidating it."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

import limpet
from limpet.errors import ExtensionError
from limpet.lab.benchmarks.examples import Batch
from limpet.lab.benchmarks.heads import mean_loss
from limpet.lab.methods import METHODS, Method
from limpet.lab.methods.divergence import require_finite
from limpet.lab.methods.experience import Experience
from limpet.lab.methods.finding import find_method
from limpet.lab.methods.options import declared_options, read_options
from limpet.lab.settings import Settings
from limpet.lab.training.eigenbasis import EigenbasisOptimizer
from limpet.lab.training.optimizers import OPTIMIZERS, SCHEDULES, Optimizer
from limpet.support.headers import nested, part
from limpet.support.precision import widen


class Learner:
    def __init__(self, model: nn.Module, settings: Settings) -> None:
        self._model, self._settings = model, settings
        spec = find_method(settings.method)
        strengths = spec.strengths(settings)
        self.methods = [
            self._started(kind, place, strengths.get(name, 0.0))
            for place, (name, kind) in enumerate(spec.parts.items())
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

    @property
    def is_resumable(self) -> bool:
        """A user's class may keep state anywhere, so it must define `state_dict` itself."""
        kinds = map(type, self.methods)
        return all(kind in METHODS.values() or "state_dict" in vars(kind) for kind in kinds)

    def start_task(self, experience: Experience) -> Iterator[Batch]:
        """Returns the task's batches, one for each step."""
        if self._settings.restart_optimizer:
            self._optimizer = self._fresh_optimizer()
        self._model.train()
        for method in self.methods:
            method.start_task(experience)
        return islice(self._batches(experience), experience.steps)

    def require_finite(self) -> None:
        require_finite(self._parameters, "weights")

    def end_task(self, experience: Experience) -> None:
        self.require_finite()
        for method in self.methods:
            method.end_task(experience)

    def consolidate(self, experience: Experience) -> None:
        for method in self.methods:
            method.consolidate(experience)

    def state_bytes(self) -> int:
        return sum(
            int(each.state_bytes()) + (0 if each.penalty is None else each.penalty.state_bytes)
            for each in self.methods
        )

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = self._tensors(optimizer=True)
        for place, method in enumerate(self.methods):
            state |= nested(f"method {place}", method.state_dict())
        return state | nested("penalty", {} if self.penalty is None else self.penalty.state_dict())

    def load_state_dict(self, state: Mapping[str, Any], *, optimizer: bool = True) -> None:
        for name, tensor in self._tensors(optimizer=optimizer).items():
            tensor.detach().copy_(state[name])
        device = self._parameters[0].device
        for place, method in enumerate(self.methods):
            own = part(f"method {place}", state)
            method.load_state_dict({key: value.to(device, copy=True) for key, value in own.items()})
        if self.penalty is not None:
            self.penalty.load_state_dict(part("penalty", state))

    def _tensors(self, *, optimizer: bool) -> dict[str, Tensor]:
        model = chain(self._model.named_parameters(), self._model.named_buffers())
        moments = enumerate(self._optimizer.state() if optimizer else ())
        return nested("model", dict(model)) | {f"optimizer/{i}": each for i, each in moments}

    def _fresh_optimizer(self) -> Optimizer | EigenbasisOptimizer:
        if self.methods[-1].rotates and self.penalty is not None:
            trained = {n: each for n, each in self._model.named_parameters() if each.requires_grad}
            return EigenbasisOptimizer(trained, self.penalty.terms(), self._settings)
        return OPTIMIZERS[self._settings.optimizer](self._parameters, self._settings)

    def _started(self, kind: type[Method], place: int, strength: float) -> Method:
        settings, method = self._settings, kind()
        method.model, method.settings, method.strength = self._model, settings, strength
        method.options = read_options(declared_options(kind), dict(settings.options or ()))
        method.optimizer = lambda: self._optimizer.as_torch()
        # A stream each, so that a method draws the same with a penalty beside it as without.
        stream = 2 if kind.overrides("estimator") else 3 + place
        method.generator = torch.Generator().manual_seed(settings.seed + stream)
        if (estimator := method.estimator()) is not None:
            method.penalty = limpet.Penalty(
                self._model,
                estimator,
                strength=strength,
                decay=settings.decay,
                anchors=settings.anchors,
                calibrate=settings.calibrate,
                adapters=_lora_adapters if settings.lora_rank else None,
            )
        method.start()
        return method

    def _batches(self, experience: Experience) -> Iterable[Batch]:
        batch_norm = any(isinstance(layer, _BatchNorm) for layer in self._model.modules())
        usual = experience.shuffled(never_alone=batch_norm)
        batches: Iterable[Batch] = usual
        for method in self.methods:
            batches = method.batches(experience, batches)
            if not isinstance(batches, Iterable):
                raise _returned(method, "batches", batches, "batches of (inputs, labels)")
        return (
            batches if batches is usual or self.replays else self._of_one_task(batches, experience)
        )

    def _of_one_task(self, batches: Iterable[Batch], experience: Experience) -> Iterator[Batch]:
        for inputs, labels in batches:
            if labels.min() < experience.heads[0].start:
                raise ExtensionError(
                    f"The batches of {self._settings.method} hold examples of earlier tasks, whose "
                    "outputs are not in the training softmax. Give its class `replays = True`."
                )
            yield inputs, labels

    def step(self, experience: Experience, batch: Batch, steps_done: int) -> None:
        settings, (inputs, labels) = self._settings, batch
        with torch.autocast(labels.device.type, torch.bfloat16, enabled=settings.bfloat16):
            outputs = self._model(inputs)
        outputs = widen(outputs)
        loss = mean_loss(outputs, labels, experience.heads, settings.label_smoothing)
        for method in self.methods:
            if (added := method.added_loss(experience, inputs, labels, outputs)) is not None:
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
        lr = settings.rate if experience.index else settings.first_rate or settings.rate
        self._optimizer.step(lr * SCHEDULES[settings.schedule](steps_done / experience.steps))
        for method in self.methods:
            method.after_step()


def _lora_adapters(model: nn.Module) -> list[limpet.Adapter]:
    from limpet.integrations.peft import lora_adapters  # imports PEFT

    return lora_adapters(model)


def _returned(method: Method, hook: str, found: object, wanted: str) -> ExtensionError:
    what = f"the shape {tuple(found.shape)}" if isinstance(found, Tensor) else f"{found!r:.80}"
    return ExtensionError(f"{type(method).__name__}.{hook} returned {what}. Return {wanted}.")
