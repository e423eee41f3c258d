"""Small models, data and comparisons that the library's tests share."""

import itertools
from collections import Counter

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import limpet

TOLERANCE = {torch.float64: 1e-7, torch.float32: 1e-4}

ESTIMATORS = {
    "exact": limpet.DiagonalFisher(),
    "subset": limpet.DiagonalFisher(max_examples=5),
    "sample": limpet.DiagonalFisher("sample"),
    "empirical": limpet.DiagonalFisher("empirical"),
    "batched": limpet.DiagonalFisher("batched", batch_size=3),
    "kronecker": limpet.KroneckerFisher(),
    "merged": limpet.KroneckerFisher(merge=True),
    "momentum": limpet.HessianFree(),
    "eigenvector": limpet.HessianFree("eigenvector", tolerance=0.05),
    "mas": limpet.MemoryAware(),
}


class Net(nn.Module):
    """A model made of named parts and a function of (self, x)."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, x):
        return self.function(self, x)


def coin(dtype=torch.float32):
    """Its exact Fisher at input 1 is 0.25 for each weight."""
    model = nn.Linear(1, 2, bias=False, dtype=dtype)
    nn.init.zeros_(model.weight)
    return model


def mlp(*sizes, dtype=torch.float64):
    sizes = sizes or (4, 5, 3)
    layers = [part for a, b in itertools.pairwise(sizes) for part in (nn.Linear(a, b), nn.Tanh())]
    return nn.Sequential(*layers[:-1]).to(dtype)


def data(examples=7, features=4, classes=3, dtype=torch.float64):
    return torch.randn(examples, features, dtype=dtype), torch.randint(classes, (examples,))


def batches(size, *tensors):
    return list(zip(*(tensor.split(size) for tensor in tensors), strict=True))


def trained_optimizer(model, x, y):
    """An Adam that has a momentum, and has moved no weight."""
    optimizer = torch.optim.Adam(model.parameters(), lr=0.0)
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def consolidate(penalty, model, x, y, size=4):
    penalty.consolidate(batches(size, x, y), optimizer=trained_optimizer(model, x, y))


def shake(model, scale=0.3):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += scale * torch.randn_like(parameter)
    return model


def assert_same(actual, expected, tolerance=1e-7):
    """Each parameter to a tolerance relative to its own largest value.

    A value that is zero but for rounding, such as a key bias's, is judged on the model's scale.
    """
    assert actual.keys() == expected.keys()
    largest = max(float(value.abs().max()) for value in expected.values())
    assert largest > 0
    for name, value in expected.items():
        scale = max(float(value.abs().max()), 1e-6 * largest)
        torch.testing.assert_close(
            actual[name].double().cpu(),
            value.double(),
            rtol=0,
            atol=tolerance * scale,
            msg=lambda message, name=name: f"{name}: {message}",
        )


def value(penalty):
    return float(penalty().detach())


def treatments(model, loader, estimator=ESTIMATORS["exact"], **options):
    """What `describe` says of each parameter."""
    penalty = limpet.Penalty(model, estimator, strength=1.0)
    penalty.consolidate(loader, **options)
    lines = penalty.describe().split("Parameters held")[1].splitlines()[1:-1]
    return {line.split()[0]: line.split(": ", 1)[1] for line in lines}


def times(weight=1.0):
    """The layer x → weight · x."""
    layer = nn.Linear(1, 1, bias=False)
    nn.init.constant_(layer.weight, weight)
    return layer


def column(*values):
    return torch.tensor(values, dtype=torch.float32)[:, None]


def gaussian_fisher(model, loader, name="weight", **options):
    """Of one weight: the mean over the examples of Σ (∂ output / ∂ weight)²."""
    return limpet.importance(model, loader, likelihood=limpet.Gaussian(), **options)[name].item()


class Counted(TorchDispatchMode):
    """The operations other than views, by name, and the dtypes of their results."""

    def __init__(self):
        super().__init__()
        self.calls = Counter()
        self.dtypes = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls[function.overloadpacket.__name__] += not function.is_view
        result = function(*args, **kwargs or {})
        self.dtypes.add(getattr(result, "dtype", None))
        return result
