"""The penalties that the release saved, and what is read off them. Public names only."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

import limpet

FILES = Path(__file__).parent / "files"


def wave(shape, phase):
    """Irregular numbers that no change to a random generator can move."""
    steps = torch.arange(torch.Size(shape).numel(), dtype=torch.float64)
    return (0.37 * steps**2 + 1.3 * steps + phase).sin().view(shape).float()


@torch.no_grad()
def settle(model, stage):
    """Give every trainable parameter its value at a stage of training."""
    for place, parameter in enumerate(model.parameters()):
        moved = stage if parameter.requires_grad else 0
        parameter.copy_(0.5 * wave(parameter.shape, place) + 0.1 * wave(parameter.shape, 7 * moved))
    return model


class InputsFirst(nn.Module):
    """A linear layer as GPT-2's `Conv1D` stores it."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(inputs, outputs))
        self.bias = nn.Parameter(torch.empty(outputs))

    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight)


class Adapted(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.requires_grad_(False)
        self.up = nn.Parameter(torch.empty(outputs, 2))
        self.down = nn.Parameter(torch.empty(2, inputs))
        self.scale = 1.5

    def forward(self, x):
        return super().forward(x) + self.scale * x @ self.down.T @ self.up.T


def own_adapters(model):
    layers = (each for each in model.modules() if isinstance(each, Adapted))
    return [limpet.Adapter(each.weight, each.up, each.down, each.scale) for each in layers]


def peft_adapters(model):
    from limpet.integrations.peft import lora_adapters

    return lora_adapters(model)


def dense():
    return nn.Sequential(nn.Linear(8, 4), nn.LayerNorm(4), nn.Tanh(), nn.Linear(4, 3, bias=False))


def grouped():
    convolution = nn.Conv1d(2, 4, 3, groups=2)
    return nn.Sequential(
        nn.Unflatten(1, (2, 4)), convolution, nn.Tanh(), nn.Flatten(), nn.Linear(8, 3)
    )


def transposed():
    return nn.Sequential(InputsFirst(8, 4), nn.Tanh(), InputsFirst(4, 3))


def adapted():
    return nn.Sequential(Adapted(8, 4), nn.Tanh(), nn.Linear(4, 3))


def adapted_and_training():
    return adapted().requires_grad_()


def peft_model():
    import peft

    return peft.get_peft_model(dense(), peft.LoraConfig(r=2, lora_alpha=3, target_modules=["0"]))


@dataclass(frozen=True)
class Case:
    network: Callable[[], nn.Module]
    estimator: limpet.Estimator
    options: dict = field(default_factory=dict)

    def fresh(self):
        model = settle(self.network(), 0)
        return limpet.Penalty(model, self.estimator, strength=3.0, **self.options)

    def consolidated(self):
        penalty = self.fresh()
        learn(penalty, 1)
        learn(penalty, 2)
        return penalty


DIAGONAL, KRONECKER = limpet.DiagonalFisher(), limpet.KroneckerFisher()
MERGED = limpet.KroneckerFisher(merge=True)
EACH, OWN = {"anchors": "each", "decay": 0.5}, {"adapters": own_adapters}
CASES = {
    "diagonal": Case(dense, DIAGONAL),
    "diagonal-each": Case(dense, DIAGONAL, EACH),
    "batched": Case(dense, limpet.DiagonalFisher("batched", batch_size=4), {"decay": 0.5}),
    "chosen": Case(dense, KRONECKER, {"parameters": ["0.weight", "1.bias"]}),
    "memory-aware": Case(dense, limpet.MemoryAware()),
    "identity": Case(dense, limpet.Identity(), EACH),
    "kronecker": Case(dense, KRONECKER, {"decay": 0.5}),
    "kronecker-each": Case(dense, limpet.KroneckerFisher("empirical"), EACH),
    "merged": Case(dense, MERGED, {"decay": 0.5}),
    "grouped": Case(grouped, KRONECKER, EACH),
    "grouped-merged": Case(grouped, MERGED),
    "transposed": Case(transposed, KRONECKER),
    "adapter-diagonal": Case(adapted, DIAGONAL, OWN | EACH),
    "adapter-kronecker": Case(adapted, KRONECKER, OWN | EACH),
    "adapter-merged": Case(adapted, MERGED, OWN),
    "base-trains-diagonal": Case(adapted_and_training, DIAGONAL, OWN),
    "base-trains-kronecker": Case(adapted_and_training, KRONECKER, OWN | EACH),
    "peft": Case(peft_model, KRONECKER, {"adapters": peft_adapters}),
}


def task(number):
    return wave((7, 8), 11 * number), (torch.arange(7) * number) % 3


def learn(penalty, number):
    settle(penalty.model, number)
    penalty.consolidate([task(number)])


def gradients(model):
    trainable = (each for each in model.parameters() if each.requires_grad)
    return torch.cat([(0 * p if p.grad is None else p.grad).detach().flatten() for p in trainable])


def readings(penalty):
    model = penalty.model
    model.zero_grad()
    value = penalty()
    value.backward()
    found = {"value": value.detach(), "gradient": gradients(model)}
    model.zero_grad()
    penalty.backward(2.0)
    importance = penalty.importance()
    return found | {
        "doubled gradient": gradients(model),
        "importance": torch.cat([importance[name].flatten() for name in sorted(importance)]),
        "tasks": torch.tensor(penalty.tasks),
    }


def sequel(penalty, case):
    """What a penalty of two tasks gives as training goes on, and again after a third task."""
    settle(penalty.model, 3)
    found = readings(penalty)
    if "adapters" not in case.options:
        penalty.precondition(0.05)
        found["preconditioned"] = gradients(penalty.model)
    learn(penalty, 3)
    settle(penalty.model, 4)
    return found | {f"later {key}": value for key, value in readings(penalty).items()}
