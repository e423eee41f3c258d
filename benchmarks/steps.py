"""What a penalty adds to a training step, and to a whole run."""

import copy
import os
from functools import partial

import torch
from timing import Batch, Work, dense_workload, parse, ratios
from torch import nn
from torch.nn import functional as F

import limpet
from limpet.lab import resolve, run
from limpet.lab.networks.built_in import mlp

STEPS = 20


def steps(model: nn.Module, batch, added=None, after=None) -> Work:
    """Steps of fused Adam. The tiny rate keeps the work the same from round to round."""
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-7, fused=True)

    def work() -> None:
        for _ in range(STEPS):
            loss = F.cross_entropy(model(batch[0]), batch[1])
            optimizer.zero_grad()
            (loss if added is None else loss + added()).backward()
            if after is not None:
                after()
            optimizer.step()

    return work


def diagonal(device: torch.device, rounds: int) -> None:
    model, batch = dense_workload(2, 128, device)
    penalty = limpet.Penalty(model, limpet.DiagonalFisher(), strength=100.0)
    penalty.consolidate([batch])
    work = {
        "penalty.backward()": steps(model, batch, after=penalty.backward),
        "loss + penalty()": steps(model, batch, added=penalty),
    }
    print("\n784-400-400, batch 128, fused Adam, in plain steps")
    for name, ratio in ratios(steps(model, batch), work, 3 * rounds).items():
        print(f"  {name:20}{ratio:6.2f}")


def small_workload(device: torch.device) -> tuple[nn.Module, Batch]:
    model = mlp(784, (100, 100), 10).to(device)
    return model, (torch.rand(64, 784).to(device), torch.randint(10, (64,)).to(device))


def kronecker(device: torch.device, rounds: int) -> None:
    plain, batch = small_workload(device)
    work, sizes = {}, {}
    for merge, tasks in ((True, 5), (True, 50), (False, 5), (False, 50)):
        model = copy.deepcopy(plain)
        penalty = limpet.Penalty(model, limpet.KroneckerFisher(merge=merge), strength=1.0)
        for _ in range(tasks):
            penalty.consolidate([torch.rand(256, 784)])
        name = f"merge={merge}, {tasks} tasks"
        work[name], sizes[name] = steps(model, batch, after=penalty.backward), penalty.state_bytes
    print("\nKronecker, 784-100-100, batch 64, fused Adam, in plain steps")
    for name, ratio in ratios(steps(plain, batch), work, min(rounds, 3)).items():
        print(f"  {name:24}{ratio:6.2f}{sizes[name]:14,} bytes")


def floor(device: torch.device, rounds: int) -> None:
    """A merged penalty beside its two matrix products for each layer, with nothing around them."""
    model, batch = small_workload(device)
    penalty = limpet.Penalty(model, limpet.KroneckerFisher(merge=True), strength=1.0)
    penalty.consolidate([batch])
    sides = [(m.out_features, m.in_features + 1) for m in model if isinstance(m, nn.Linear)]
    layers = [[torch.rand(s).to(device) for s in ((o, o), (o, i), (i, i))] for o, i in sides]
    work = {
        "the penalty": steps(model, batch, after=penalty.backward),
        "its products": steps(model, batch, after=lambda: [g @ d @ a for g, d, a in layers]),
    }
    print("\nMerged Kronecker and its floor, in plain steps")
    for name, ratio in ratios(steps(model, batch), work, 3 * rounds).items():
        print(f"  {name:20}{ratio:6.2f}")


def whole_run(device: torch.device, rounds: int) -> None:
    def one(method: str) -> None:
        settings = resolve("split-mnist", method)
        run(settings, data_dir=os.environ.get("LIMPET_DATA_DIR"), device=str(device))

    work = {"ewc-exact": partial(one, "ewc-exact")}
    ratio = ratios(partial(one, "none"), work, 1, warm_up=False)["ewc-exact"]
    print(f"\nA whole Split MNIST run, ewc-exact against none: {ratio:.2f}")


if __name__ == "__main__":
    parts = {"diagonal": diagonal, "kronecker": kronecker, "floor": floor, "run": whole_run}
    arguments = parse(__doc__, parts)
    for part in arguments.only:
        parts[part](arguments.device, arguments.rounds)
