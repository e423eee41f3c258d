"""The loop that every trainer must equal."""

import torch
from torch.nn import functional as F

import limpet
from tests.helpers import data, mlp, shake

RATE, CLIP, STRENGTH = 0.1, 0.5, 3.0


def new_task(model=None, strength=STRENGTH):
    """A model that has moved since its first task, its penalty, and ten new examples."""
    torch.manual_seed(0)
    model = mlp(dtype=torch.float32) if model is None else model()
    penalty = limpet.Penalty(model, limpet.DiagonalFisher(), strength=strength)
    old = data(dtype=torch.float32)
    penalty.consolidate([old], forward=lambda m, batch: (logits(m, batch[0]), batch[1]))
    return shake(model), penalty, *data(10, dtype=torch.float32)


def logits(model, x):
    outputs = model(x)
    return outputs["logits"] if isinstance(outputs, dict) else outputs


def optimizer_of(model, **options):
    return torch.optim.SGD(model.parameters(), lr=RATE, momentum=0.5, **options)


def train(model, penalty, groups, clip=CLIP):
    """One step on each (x, y, weight of its mean loss). Returns the losses and the penalties."""
    optimizer, losses, values = optimizer_of(model), [], []
    for x, y, weight in groups:
        optimizer.zero_grad()
        loss, value = F.cross_entropy(logits(model, x), y), penalty()
        (weight * loss + value).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        losses.append(loss.item())
        values.append(value.item())
    return losses, values


def weights(model):
    return [parameter.detach() for parameter in model.parameters()]
