from copy import deepcopy

import pytest
import torch
from torch import nn

import limpet
from limpet.extend import Kronecker
from limpet.lab import resolve, run
from limpet.lab.training.eigenbasis import EigenbasisOptimizer


def test_adam_steps_as_torchs_own_does_on_the_coordinates_of_known_bases():
    torch.manual_seed(0)
    layer = nn.Linear(4, 3).double()
    left, right = (torch.linalg.qr(torch.randn(n, n).double()).Q for n in (3, 5))
    factors = [(q * torch.arange(1, len(q) + 1) @ q.T)[None] for q in (left, right)]
    term = Kronecker({"weight": (3, 4), "bias": (3,)}, *factors)
    settings = resolve("permuted-digits", "kronecker-rotated", weight_decay=0.1)
    ours = EigenbasisOptimizer(dict(layer.named_parameters()), [term], settings)

    def matrix():
        return torch.cat([layer.weight, layer.bias[:, None]], 1)

    coordinates = nn.Parameter(left.T @ matrix().detach() @ right)
    theirs = torch.optim.Adam([coordinates], 0.05, weight_decay=0.1)
    for target in torch.randn(5, 3, 5).double():
        (matrix() - target).pow(4).sum().backward()
        ours.step(0.05)
        (left @ coordinates @ right.T - target).pow(4).sum().backward()
        theirs.step()
        theirs.zero_grad()
    torch.testing.assert_close(matrix(), left @ coordinates @ right.T)


@pytest.mark.parametrize("merge", [True, False])
def test_sgd_is_the_same_in_any_basis(merge):
    torch.manual_seed(0)
    layers = nn.Conv1d(4, 6, 2, groups=2), nn.Flatten(), nn.LayerNorm(12), nn.Linear(12, 3, False)
    model, inputs = nn.Sequential(*layers).double(), torch.randn(2, 16, 4, 3).double()
    penalty = limpet.Penalty(model, limpet.KroneckerFisher(merge=merge), strength=1)
    for task in inputs:
        penalty.consolidate([task])
    twin = deepcopy(model)
    settings = resolve("permuted-digits", "kronecker-rotated", optimizer="sgd", weight_decay=0.1)
    ours = EigenbasisOptimizer(dict(model.named_parameters()), penalty.terms(), settings)
    theirs = torch.optim.SGD(twin.parameters(), 0.05, momentum=0.9, weight_decay=0.1)
    for _ in range(3):
        for each in (model, twin):
            each(inputs[0]).square().mean().backward()
        ours.step(0.05)
        theirs.step()
        theirs.zero_grad()
        for each in (model, twin):
            each[0].weight.data.clamp_(-0.2, 0.2)  # as a joined method might
    torch.testing.assert_close(list(model.parameters()), list(twin.parameters()))


def test_the_method_rotates_from_the_second_task_on():
    same = {"tasks": 2, "steps": 20, "batch_size": 64, "rate": 0.01, "strength": 3}
    plain, rotated = (
        run(resolve("permuted-digits", name, **same))["accuracy"]
        for name in ("kronecker-tuned", "kronecker-rotated")
    )
    assert plain[0] == rotated[0]
    assert plain[1] != rotated[1]


def test_an_optimizers_state_is_not_carried_into_another_basis():
    with pytest.raises(ValueError, match="Set restart_optimizer to true"):
        resolve("permuted-digits", "kronecker-rotated", restart_optimizer=False)
