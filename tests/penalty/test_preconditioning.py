import pytest
import torch
from torch import nn
from torch.nn import functional as F

from limpet import DiagonalFisher, Gaussian, KroneckerFisher, Penalty
from tests.helpers import coin, data, mlp


def preconditioned(inputs, gradient, damping):
    model = nn.Linear(inputs.shape[1], 1, bias=False)
    penalty = Penalty(model, KroneckerFisher(), strength=0.0)
    penalty.consolidate(inputs.split(16), likelihood=Gaussian())
    model.weight.grad = gradient[None].clone()
    penalty.precondition(damping)
    return model.weight.grad[0]


def test_a_tiny_damping_projects():
    actual = preconditioned(torch.ones(1, 2), torch.tensor([1.0, 0]), 1e-10)
    assert actual.tolist() == pytest.approx([0.5, -0.5], abs=1e-6)


def test_rounding_does_not_block_unused_directions():
    basis, gradient = torch.randn(5, 40), torch.randn(40)
    actual = preconditioned(torch.randn(200, 5) @ basis, gradient, 1e-10)
    expected = gradient - torch.linalg.pinv(basis) @ basis @ gradient
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_an_input_that_is_small_but_used_stays_protected():
    actual = preconditioned(torch.tensor([[1.0, 0], [0, 1e-4]]), torch.ones(2), 5e-9)
    assert actual.tolist() == pytest.approx([0, 0.5], abs=1e-6)


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("damping", [0.3, [0.3, 0.02], {"2": 0.02, "0": 0.3}])
def test_layers_are_multiplied_by_the_inverse(damping, merge):
    model = mlp()
    penalty = Penalty(model, KroneckerFisher(merge=merge), strength=5.0, decay=0.5)
    sums = [0, 0]
    for _ in range(3):
        x, y = data()
        penalty.consolidate([(x, y)])
        inputs = [F.pad(a, (0, 1), value=1) for a in (x, model[:2](x).detach())]
        sums = [0.5 * total + a.T @ a / 7 for total, a in zip(sums, inputs, strict=True)]
        gradients = [torch.randn(5, 5).double(), torch.randn(3, 6).double()]
        for layer, gradient in zip(model[::2], gradients, strict=True):
            layer.weight.grad, layer.bias.grad = gradient[:, :-1].clone(), gradient[:, -1].clone()
        penalty.precondition(damping)
        dampings = [0.3, 0.3 if damping == 0.3 else 0.02]
        for layer, gradient, total, d in zip(model[::2], gradients, sums, dampings, strict=True):
            actual = torch.cat([layer.weight.grad, layer.bias.grad[:, None]], 1)
            torch.testing.assert_close(actual @ (torch.eye(len(total)) + total / d), gradient)


def test_a_diagonal_divides_and_nothing_happens_before_the_first_task():
    model = coin()
    penalty = Penalty(model, DiagonalFisher(), strength=9.0)
    model.weight.grad = torch.ones(2, 1)
    penalty.precondition(0.125)
    assert model.weight.grad.flatten().tolist() == [1, 1]
    penalty.consolidate([torch.ones(1, 1)])
    penalty.precondition(0.125)
    assert model.weight.grad.flatten().tolist() == pytest.approx([1 / 3] * 2)


def test_matrices_are_decomposed_once_a_task(monkeypatch):
    calls, eigh = [], torch.linalg.eigh
    monkeypatch.setattr(torch.linalg, "eigh", lambda matrix: calls.append(1) or eigh(matrix))
    model, (x, y) = mlp(), data()
    penalty = Penalty(model, KroneckerFisher(), strength=1.0)
    penalty.consolidate([(x, y)])
    F.cross_entropy(model(x), y).backward()
    for damping in (0.1, 0.1, 0.2, 0.1):
        penalty.precondition(damping)
    assert len(calls) == 2  # one for each layer


@pytest.mark.parametrize("damping", [0, -1, float("nan"), "1", [0.1], [0.1, 0], {"0": 0.1}])
def test_a_bad_damping_is_refused(damping):
    penalty = Penalty(mlp(), KroneckerFisher(), strength=1.0)
    with pytest.raises((ValueError, TypeError), match="`damping` must be"):
        penalty.precondition(damping)


def test_a_bias_frozen_between_tasks_leaves_both_protected():
    model, tasks = nn.Linear(3, 1), torch.tensor([[1.0, 0, 0], [1, 1, 0]])
    penalty = Penalty(model, KroneckerFisher(merge=True), strength=0.0)
    for x in tasks:
        penalty.consolidate([x[None]], likelihood=Gaussian())
        model.bias.requires_grad_(False)
    model.weight.grad = torch.tensor([[0.0, 1, 1]])
    penalty.precondition(1e-8)
    assert model.weight.grad[0].tolist() == pytest.approx([0, 0, 1], abs=1e-6)
