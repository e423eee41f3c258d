"""Fused Adam and SGD, through torch's functional forms.

The results are those of `torch.optim`'s classes. The first of those to be built imports the
compiler, which takes longer than a short run, and their wrappers slow every small step.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from limpet.lab.settings import Settings

# The factor on the learning rate, by the part of the task that is done.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


def gradient_of(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad


class Optimizer(ABC):
    def __init__(self, parameters: list[Tensor], settings: Settings) -> None:
        self.parameters = parameters
        self._settings = settings
        self._momenta = [torch.zeros_like(parameter) for parameter in parameters]

    def step(self, lr: float) -> None:
        """Apply the gradients, and clear them."""
        with torch.no_grad():
            self._update([gradient_of(each) for each in self.parameters], lr)
        for parameter in self.parameters:
            parameter.grad = None

    def state(self) -> list[Tensor]:
        """The tensors that a step updates in place, besides the parameters."""
        return self._momenta

    @abstractmethod
    def _update(self, gradients: list[Tensor], lr: float) -> None: ...

    @abstractmethod
    def as_torch(self) -> torch.optim.Optimizer:
        """The `torch.optim` optimizer in the same state, for estimators that read one."""


class Adam(Optimizer):
    def __init__(self, parameters: list[Tensor], settings: Settings) -> None:
        super().__init__(parameters, settings)
        self._squares = [torch.zeros_like(parameter) for parameter in parameters]
        self._steps = [torch.zeros((), device=parameter.device) for parameter in parameters]
        self._direction = self._momenta
        if settings.direction_decay is not None:
            self._direction = [torch.zeros_like(parameter) for parameter in parameters]

    def state(self) -> list[Tensor]:
        direction = [] if self._direction is self._momenta else self._direction
        return [*self._momenta, *self._squares, *self._steps, *direction]

    def _update(self, gradients: list[Tensor], lr: float) -> None:
        if (decay := self._settings.direction_decay) is not None:
            for average, gradient in zip(self._direction, gradients, strict=True):
                average.lerp_(gradient, 1 - decay)
        adam(
            self.parameters,
            gradients,
            self._momenta,
            self._squares,
            [],
            self._steps,
            fused=True,
            amsgrad=False,
            beta1=self._settings.momentum,
            beta2=self._settings.second_moment,
            lr=lr,
            weight_decay=self._settings.weight_decay,
            eps=1e-8,
            maximize=False,
        )

    def as_torch(self) -> torch.optim.Optimizer:
        betas = (self._settings.momentum, self._settings.second_moment)
        twin = torch.optim.Adam(self.parameters, self._settings.rate, betas)
        states = zip(self.parameters, self._steps, self._direction, self._squares, strict=True)
        for parameter, step, momentum, square in states:
            twin.state[parameter] = {"step": step, "exp_avg": momentum, "exp_avg_sq": square}
        return twin


class SGD(Optimizer):
    def _update(self, gradients: list[Tensor], lr: float) -> None:
        sgd(
            self.parameters,
            gradients,
            cast(list[Tensor | None], self._momenta if self._settings.momentum else []),
            fused=True,
            weight_decay=self._settings.weight_decay,
            momentum=self._settings.momentum,
            lr=lr,
            dampening=0.0,
            nesterov=False,
            maximize=False,
        )

    def as_torch(self) -> torch.optim.Optimizer:
        twin = torch.optim.SGD(self.parameters, self._settings.rate, self._settings.momentum)
        for parameter, momentum in zip(self.parameters, self._momenta, strict=True):
            twin.state[parameter] = {"momentum_buffer": momentum}
        return twin


OPTIMIZERS: dict[str, Callable[[list[Tensor], Settings], Optimizer]] = {"adam": Adam, "sgd": SGD}
