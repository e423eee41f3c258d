"""Synaptic Intelligence (Zenke, Poole and Ganguli 2017)."""

import torch
from torch import Tensor, nn


class PathIntegral:
    """Each weight's share in the fall of a task's loss, for the distance that it moved.

        importance = max(0, −Σ_steps gradient · step) / (displacement² + damping)

    The gradient is that of the task's loss alone; the step is the one that was really taken.
    """

    def __init__(self, model: nn.Module, damping: float) -> None:
        self._damping = damping
        self._parameters = {
            name: parameter
            for name, parameter in model.named_parameters()
            if parameter.requires_grad
        }
        self._start = self._weights()
        self._previous = self._weights()
        self._gradients = {name: torch.zeros_like(start) for name, start in self._start.items()}
        self._integral = {name: torch.zeros_like(start) for name, start in self._start.items()}

    def describe(self) -> str:
        return (
            "Synaptic Intelligence (Zenke et al. 2017): for each weight, minus the sum over a "
            "task's training steps of the step times the gradient of the task's loss without the "
            "penalty, clamped at zero and divided by the weight's squared displacement over the "
            f"task plus {self._damping:g}."
        )

    @torch.no_grad()
    def before_step(self) -> None:
        """Call while `.grad` holds the task's gradient and nothing else."""
        for name, parameter in self._parameters.items():
            if parameter.grad is None:
                self._gradients[name].zero_()
            else:
                self._gradients[name].copy_(parameter.grad)

    @torch.no_grad()
    def after_step(self) -> None:
        for name, parameter in self._parameters.items():
            previous = self._previous[name]
            self._integral[name].addcmul_(self._gradients[name], previous.sub_(parameter))
            previous.copy_(parameter)

    def finish_task(self) -> dict[str, Tensor]:
        """The task's importances. The next task's path starts here."""
        end = self._weights()
        importances = {}
        for name, integral in self._integral.items():
            displacement = end[name] - self._start[name]
            importances[name] = integral.clamp(min=0) / (displacement.square() + self._damping)
            integral.zero_()
        self._start = end
        return importances

    def _weights(self) -> dict[str, Tensor]:
        return {name: parameter.detach().clone() for name, parameter in self._parameters.items()}
