"""Penalties saved in format 1, which every later version must open. Never write them anew.

Each is of a bias-free Linear(1, 2) with input 1, consolidated with decay 0.5 when both weights were
1 and again when both were 2.
"""

from pathlib import Path

import pytest
import torch

import limpet
from tests.helpers import coin, value

# The estimator, the anchors, and the penalty at the weights (4, 2), worked out by hand.
SAVED = {
    "diagonal": (limpet.DiagonalFisher(), "each", (0.125 * (9 + 1) + 0.25 * 4) / 2),
    "kronecker": (limpet.KroneckerFisher(), "each", (0.125 * (3 - 1) ** 2 + 0.25 * 4) / 2),
    "merged": (limpet.KroneckerFisher(merge=True), "latest", 0.375 * 4 / 2),
    "hessian-free": (limpet.HessianFree("eigenvector"), "latest", 1.5 * 0.5 / 2**0.5 * 4 / 2),
    "memory-aware": (limpet.MemoryAware(), "latest", (0.5 * 2 + 4) * 4 / 2),
    "identity": (limpet.Identity(), "latest", 1.5 * 4 / 2),
}


@pytest.mark.parametrize("name", SAVED)
def test_it_opens_with_the_right_value(name):
    estimator, anchors, right = SAVED[name]
    model = coin()
    model.weight.data = torch.tensor([[4.0], [2.0]])
    penalty = limpet.Penalty(model, estimator, strength=1.0, decay=0.5, anchors=anchors)
    penalty.load(Path(__file__).parent / "format1" / f"{name}.safetensors")
    assert penalty.tasks == 2
    assert value(penalty) == pytest.approx(right, rel=1e-5)
