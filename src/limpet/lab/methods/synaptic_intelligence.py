"""Synaptic Intelligence (Zenke, Poole and Ganguli 2017)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import limpet
from limpet.errors import BadValueError
from limpet.lab.methods.base import Method
from limpet.lab.methods.divergence import require_finite

if TYPE_CHECKING:
    from torch import Tensor

    from limpet.lab.methods.experience import Experience
    from limpet.lab.settings import Settings


class SynapticIntelligence(Method):
    """Each weight's share in the fall of a task's loss, for the distance that it moved.

        importance = max(0, −Σ_steps gradient · step) / (displacement² + damping)

    The gradient is that of the loss without the penalty; the step is the one really taken.
    """

    summary = "Synaptic Intelligence"
    default_strength = 1.0

    @classmethod
    def check(cls, settings: Settings) -> None:
        if settings.lora_rank:
            raise BadValueError(
                "si reads the gradient of each weight, which merged weights lack. Leave out "
                "lora_rank, or use another penalty."
            )

    def estimator(self) -> limpet.Estimator:
        return limpet.Identity()  # never asked: the importances come from the training itself

    def start(self) -> None:
        named = self.model.named_parameters()
        self._parameters = {name: each for name, each in named if each.requires_grad}
        self._start, self._previous = self._weights(), self._weights()
        self._gradients = {name: each.zero_() for name, each in self._weights().items()}
        self._integral = {name: each.zero_() for name, each in self._weights().items()}

    def after_backward(self) -> None:
        for name, parameter in self._parameters.items():
            if parameter.grad is None:
                self._gradients[name].zero_()
            else:
                self._gradients[name].copy_(parameter.grad)

    def after_step(self) -> None:
        for name, parameter in self._parameters.items():
            previous, weight = self._previous[name], parameter.detach()
            self._integral[name].addcmul_(self._gradients[name], previous.sub_(weight))
            previous.copy_(weight)

    def consolidate(self, experience: Experience) -> None:
        assert self.penalty is not None
        end, importances = self._weights(), {}
        for name, integral in self._integral.items():
            squared_displacement = (end[name] - self._start[name]).square()
            importances[name] = integral.clamp(min=0) / (
                squared_displacement + self.settings.si_damping
            )
            integral.zero_()
        self._start = end
        require_finite(importances.values(), "importances")
        self.penalty.add(
            importances,
            batches=experience.in_order(self.settings.curvature_batch_size),
            forward=experience.forward,
            generator=self.generator,
        )

    def state_dict(self) -> dict[str, Tensor]:
        parts = {"start": self._start, "previous": self._previous, "integral": self._integral}
        return {f"{key}/{name}": each for key in parts for name, each in parts[key].items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for key, tensor in self.state_dict().items():
            tensor.copy_(state[key])

    def describe(self) -> str:
        return (
            "Synaptic Intelligence (Zenke et al. 2017): for each weight, minus the sum over a "
            "task's training steps of the step times the gradient of the task's loss without the "
            "penalty, clamped at zero and divided by the weight's squared displacement over the "
            f"task plus {self.settings.si_damping:g}."
        )

    def _weights(self) -> dict[str, Tensor]:
        return {name: parameter.detach().clone() for name, parameter in self._parameters.items()}
