"""Six experts of a small network, each on MNIST under its own rotation or permutation."""

import copy
import math
from collections.abc import Callable
from itertools import product
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import limpet
from benchmarks.experts.rivals import RIVALS, Candidates, Expert, Weights, input_moments, tuned
from limpet.lab.data.mnist import load_mnist

EXPERTS = 6
BASE_IMAGES, EXPERT_IMAGES, MEASURED_IMAGES, VALIDATION_IMAGES = 10_000, 20_000, 4_000, 2_000
RANK = 32
Data = tuple[Tensor, Tensor]


def rotation(expert: int) -> Callable[[Tensor], Tensor]:
    angle = math.radians(30 * (expert + 1))
    cos, sin = math.cos(angle), math.sin(angle)
    matrix = torch.tensor([[[cos, -sin, 0], [sin, cos, 0]]])
    grid = F.affine_grid(matrix, [1, 1, 28, 28], align_corners=False)
    return lambda x: F.grid_sample(x.view(1, -1, 28, 28), grid, align_corners=False).view(-1, 784)


def permutation(expert: int) -> Callable[[Tensor], Tensor]:
    order = torch.randperm(784)
    return lambda x: x[:, order]


VIEWS = {"rotated": rotation, "permuted": permutation}


def train(model: nn.Module, images: Tensor, labels: Tensor) -> nn.Module:
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for x, y in zip(images.split(128), labels.split(128), strict=True):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model


def difference(model: nn.Module, base: nn.Module) -> Weights:
    return {name: value - base.state_dict()[name] for name, value in model.state_dict().items()}


@torch.no_grad()
def accuracies(base: nn.Module, change: Weights, tasks: list[Data]) -> list[float]:
    weights = {name: value + change[name] for name, value in base.state_dict().items()}
    hits = (torch.func.functional_call(base, weights, x).argmax(1) == y for x, y in tasks)
    return [round(100 * float(hit.double().mean()), 3) for hit in hits]


def consolidated(model: nn.Module, images: Tensor, rank: int | None) -> limpet.Penalty:
    penalty = limpet.Penalty(model, limpet.KroneckerFisher(rank=rank), strength=1.0)
    penalty.consolidate(images.split(1000))
    return penalty


def merges(base: nn.Module, penalties: list[limpet.Penalty], grid: list[dict]) -> Candidates:
    for settings in grid:
        limpet.merge(model := copy.deepcopy(base), penalties, **{"damping": 0.1} | settings)
        yield settings, difference(model, base)


def compare(view: str, seed: int, data_dir: Path | None) -> dict:
    """Each method's test accuracy on each expert's images."""
    torch.manual_seed(seed)
    mnist = load_mnist(data_dir)
    images, test_images = (
        torch.from_numpy(mnist.scaled(part)) for part in (mnist.train_inputs, mnist.test_inputs)
    )
    labels, test_labels = (
        torch.tensor(part).long() for part in (mnist.train_labels, mnist.test_labels)
    )
    order = torch.randperm(len(images))
    held_out, pool = order[:VALIDATION_IMAGES], order[VALIDATION_IMAGES:]
    layers = [nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)]
    base = train(nn.Sequential(*layers), images[pool[:BASE_IMAGES]], labels[pool[:BASE_IMAGES]])

    experts, dense, low_rank, validation, test = [], [], [], [], []
    for transform in map(VIEWS[view], range(EXPERTS)):
        own = pool[torch.randperm(len(pool))[:EXPERT_IMAGES]]
        seen = transform(images[own])
        model, measured = train(copy.deepcopy(base), seen, labels[own]), seen[:MEASURED_IMAGES]
        linear = {name: m for name, m in model.named_children() if isinstance(m, nn.Linear)}
        moments = input_moments(linear, lambda model=model, x=measured: model(x), bias=True)
        fisher = limpet.importance(model, measured.split(1000))
        experts.append(Expert(difference(model, base), fisher, moments))
        dense.append(consolidated(model, measured, None))
        low_rank.append(consolidated(model, measured, RANK))
        validation.append((transform(images[held_out]), labels[held_out]))
        test.append((transform(test_images), test_labels))

    grid = [{"damping": d, "shrink": s} for d, s in product((0.01, 0.1), (0.5, 0.75, 0.9, 1.0))]
    methods = {name: rival(experts) for name, rival in RIVALS.items()} | {
        "limpet": merges(base, dense, [{}]),
        "limpet, tuned": merges(base, dense, grid),
        "limpet, shrink=0": merges(base, dense, [{"shrink": 0.0}]),
        f"limpet, rank={RANK}": merges(base, low_rank, [{}]),
    }
    apart = [accuracies(base, e.change, [t])[0] for e, t in zip(experts, test, strict=True)]
    results = {"experts apart": {"test": apart}}
    for name, candidates in methods.items():
        results[name] = tuned(
            candidates,
            lambda change: round(100 - sum(accuracies(base, change, validation)) / EXPERTS, 3),
            lambda change: accuracies(base, change, test),
        )
    return results
