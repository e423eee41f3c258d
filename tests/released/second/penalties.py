"""The penalties that need format 2, and the `Drift` and `Budget` states. Documented names only."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

import limpet
from limpet.extend import Curvature, Estimator, Term
from tests.released import penalties as first
from tests.released.penalties import EACH, OWN, Case, settle, wave

FILES = Path(__file__).parent / "files"
LIMIT = 0.02


@dataclass(frozen=True, eq=False)
class RankOne(Term):
    vector: torch.Tensor

    def multiply(self, changes):
        return self.unflatten(self.vector * (self.vector @ self.flatten(changes)))

    def diagonal(self):
        return self.unflatten(self.vector.square())

    def scaled(self, factor):
        return replace(self, vector=factor**0.5 * self.vector)


@dataclass(frozen=True)
class SummedGradient(Estimator):
    def estimate(self, task):
        loss = sum(task.distribution(batch).loss() for batch, _ in task.batches())
        gradients = torch.autograd.grad(loss, list(task.parameters.values()))
        shapes = {name: tuple(weight.shape) for name, weight in task.parameters.items()}
        return Curvature([RankOne(shapes, torch.cat([g.flatten() for g in gradients]))])

    def describe(self):
        return "the outer product of the summed gradient"


LOW_RANK = limpet.KroneckerFisher(rank=2)
CASES = {
    "low-rank": Case(first.dense, LOW_RANK, {"decay": 0.5}),
    "low-rank-each": Case(first.dense, LOW_RANK, EACH),
    "low-rank-merged": Case(first.dense, limpet.KroneckerFisher(rank=2, merge=True)),
    "low-rank-grouped": Case(first.grouped, LOW_RANK),
    "low-rank-transposed": Case(first.transposed, LOW_RANK),
    "fingerprint": Case(first.adapted, LOW_RANK, OWN),
    "fingerprint-each": Case(first.adapted, LOW_RANK, OWN | EACH),
    "fingerprint-peft": Case(first.peft_model, LOW_RANK, {"adapters": first.peft_adapters}),
    "adapter-kronecker": first.CASES["adapter-kronecker"],
    "own-structure": Case(first.dense, SummedGradient(), EACH),
}


def wide():
    return nn.Sequential(nn.Linear(8, 4), nn.Tanh(), nn.Linear(4, 1100))


# The network, its number of inputs, and the likelihood.
DRIFTS = {
    "softmax": (first.dense, 12, limpet.Categorical()),
    "wide-softmax": (wide, 2, limpet.Categorical()),
    "bernoulli": (first.dense, 12, limpet.Bernoulli()),
    "gaussian": (first.dense, 12, limpet.Gaussian()),
}


def drift_of(name, *, empty=False):
    network, examples, likelihood = DRIFTS[name]
    batches = None if empty else list(wave((examples, 8), 5).split(5))
    return limpet.Drift(settle(network(), 0), batches, likelihood=likelihood)


def old_inputs(examples, seed):
    return torch.randn(examples, 8, generator=torch.Generator().manual_seed(seed))


def new_task():
    return wave((8, 8), 3) + 1, torch.full((8,), 2)


def budget_of(*, teacher, stage=0):
    """Made on the original weights, or on those of another `stage`, which a state must replace."""
    model = settle(first.dense(), stage)
    old, held_out = old_inputs(64, 1).split(16), old_inputs(256, 2).split(32)
    penalty = limpet.Penalty(model, limpet.KroneckerFisher(), strength=1.0)
    penalty.consolidate(list(old))
    drift, distilled = (limpet.Drift(model, list(each)) for each in (held_out, old))
    return limpet.Budget(penalty, drift, limit=LIMIT, teacher=distilled if teacher else None)


def train(budget, steps):
    model, (x, y) = budget.penalty.model, new_task()
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(steps):
        optimizer.zero_grad()
        (F.cross_entropy(model(x), y) + budget.loss()).backward()
        budget.penalty.backward()
        optimizer.step()
        budget.step()
