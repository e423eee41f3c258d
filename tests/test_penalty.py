"""The penalty's value and gradient, over several tasks."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import limpet
from limpet import DiagonalFisher, KroneckerFisher, Penalty
from tests import reference
from tests.helpers import ESTIMATORS, assert_same, coin, consolidate, data, mlp, shake, value

ONE = [torch.ones(1, 1)]


def grads(model):
    return reference.flatten(parameter.grad for parameter in model.parameters())


@pytest.mark.parametrize("decay", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("estimator", [DiagonalFisher(), KroneckerFisher()])
def test_coin_moved_by_two(estimator, decay):
    model = coin()
    penalty = Penalty(model, estimator, strength=1.0, decay=decay)
    penalty.consolidate(ONE)
    assert value(penalty) == 0
    model.weight.data[0] += 2
    penalty.backward()
    assert (value(penalty), model.weight.grad[0].item()) == pytest.approx((0.5, 0.5))


@pytest.mark.parametrize("name", ["exact", "kronecker", "merged"])
def test_decay(name):
    penalty = Penalty(coin(), ESTIMATORS[name], strength=1.0, decay=0.5)
    for right in (0.25, 0.375, 0.4375):
        penalty.consolidate(ONE)
        assert penalty.importance()["weight"].flatten().tolist() == pytest.approx([right] * 2)


@pytest.mark.parametrize("anchors", ["latest", "each"])
@pytest.mark.parametrize("estimator", [DiagonalFisher(), KroneckerFisher(), limpet.Identity()])
def test_value_gradient_and_hessian_follow_the_formula(estimator, anchors):
    """One layer and one example a task, so that the Kronecker product is the dense Fisher."""
    model = mlp(4, 3)
    penalty = Penalty(model, estimator, strength=3.0, decay=0.7, anchors=anchors)
    terms = []
    for age in (2, 1, 0):
        x, y = data(1)
        penalty.consolidate([(x, y)])
        fisher = reference.dense_fisher(model, x, y)
        forms = {
            DiagonalFisher(): fisher.diagonal().diag(),
            limpet.Identity(): torch.eye(15).double(),
        }
        terms.append(
            (3 * 0.7**age * forms.get(estimator, fisher), reference.flatten(model.parameters()))
        )
        shake(model)
    now = reference.flatten(model.parameters())
    steps = [(c, now - (anchor if anchors == "each" else terms[-1][1])) for c, anchor in terms]
    gradient = sum(c @ step for c, step in steps)

    assert value(penalty) == pytest.approx(float(sum(step @ c @ step for c, step in steps)) / 2)
    penalty().backward()
    torch.testing.assert_close(grads(model), gradient)
    (0.5 * penalty()).backward()
    penalty.backward(scale=2.0)
    torch.testing.assert_close(grads(model), 3.5 * gradient)
    first = torch.autograd.grad(penalty(), list(model.parameters()), create_graph=True)
    second = torch.autograd.grad(sum(part.sum() for part in first), list(model.parameters()))
    torch.testing.assert_close(reference.flatten(second), sum(c for c, _ in steps).sum(1))


@pytest.mark.parametrize("name", ["exact", "kronecker"])
def test_two_values_can_be_alive_at_once(name):
    model = mlp()
    penalty = Penalty(model, ESTIMATORS[name], strength=1.0)
    consolidate(penalty, model, *data())
    shake(model)
    first = penalty()
    penalty.strength = 2.0
    penalty.backward()
    doubled = grads(model)
    model.zero_grad()
    second = penalty()
    first.backward(retain_graph=True)
    first.backward()
    second.backward()
    torch.testing.assert_close(grads(model), 2 * doubled)


@pytest.mark.parametrize(
    ("name", "anchors"),
    [("exact", "latest"), ("exact", "each"), ("merged", "latest"), ("momentum", "each")],
)
def test_memory_is_constant(name, anchors):
    model = mlp()
    penalty = Penalty(model, ESTIMATORS[name], strength=1.0, anchors=anchors)
    sizes = set()
    for _ in range(4):
        consolidate(penalty, shake(model), *data())
        tensors = [t for t in penalty.state_dict().values() if isinstance(t, torch.Tensor)]
        sizes |= {penalty.state_bytes, sum(tensor.nbytes for tensor in tensors)}
    assert len(sizes) == 1


def test_before_the_first_task_it_is_zero_and_touches_nothing():
    model = mlp()
    penalty = Penalty(model, DiagonalFisher(), strength=1.0)
    penalty().backward()
    penalty.backward()
    assert (penalty().shape, value(penalty), penalty.importance()) == ((), 0, {})
    assert all(parameter.grad is None for parameter in model.parameters())


def test_strength_zero_is_plain_training():
    x, y = data()
    plain = mlp()
    held = copy.deepcopy(plain)
    penalty = Penalty(held, DiagonalFisher(), strength=0)
    penalty.consolidate([(x, y)])
    for model, extra in ((plain, lambda: 0), (held, penalty)):
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            (F.cross_entropy(model(x), y) + extra()).backward()
            optimizer.step()
    assert torch.equal(reference.flatten(plain.parameters()), reference.flatten(held.parameters()))


def test_at_the_anchor_a_huge_strength_leaves_the_gradient_whole():
    model, (x, y) = mlp(dtype=torch.float32), data(dtype=torch.float32)
    penalty = Penalty(model, DiagonalFisher(), strength=1e13)
    penalty.consolidate([(x, y)])
    F.cross_entropy(model(x), y).backward()
    before = grads(model)
    penalty.backward()
    assert torch.equal(grads(model), before)


@pytest.mark.parametrize("name", ["exact", "kronecker"])
def test_autocast_does_not_round_the_penalty(name):
    model = mlp(dtype=torch.float32)
    penalty = Penalty(model, ESTIMATORS[name], strength=1.0)
    consolidate(penalty, model, *data(dtype=torch.float32))
    shake(model)
    expected = value(penalty)
    with torch.autocast("cpu"):
        assert value(penalty) == expected


def test_frozen_parameters_get_no_gradient_and_sparse_ones_a_dense_one():
    model = nn.Sequential(nn.Embedding(3, 2, sparse=True), nn.Linear(2, 2))
    penalty = Penalty(model, limpet.Identity(), strength=1.0)
    penalty.consolidate([])
    model[1].requires_grad_(False)
    model[0].weight.data += 1
    model[0](torch.tensor([0])).sum().backward()
    penalty.backward()
    torch.testing.assert_close(model[0].weight.grad, torch.tensor([[2.0, 2], [1, 1], [1, 1]]))
    assert model[1].weight.grad is None


def test_only_the_named_parameters_are_held():
    model, (x, y) = mlp(), data()
    penalty = Penalty(model, DiagonalFisher(), strength=1.0, parameters=["2.bias"])
    penalty.consolidate([(x, y)])
    assert_same(penalty.importance(), {"2.bias": reference.fisher(model, x, y)["2.bias"]})
    shake(model[0])
    assert value(penalty) == 0


@pytest.mark.parametrize("name", ["exact", "merged"])
def test_add_takes_a_diagonal_from_elsewhere(name):
    model = coin()
    penalty = Penalty(model, ESTIMATORS[name], strength=1.0, decay=0.5)
    penalty.consolidate(ONE)
    given = {"weight": torch.tensor([[1.0], [2.0]])}
    penalty.add(given)
    given["weight"].zero_()
    model.weight.data[0] += 2
    assert penalty.importance()["weight"].flatten().tolist() == pytest.approx([1.125, 2.125])
    assert value(penalty) == pytest.approx(2.25)


@pytest.mark.parametrize(
    ("importances", "cause"),
    [
        ({"weight": -torch.ones(2, 1)}, "negative"),
        ({"weight": torch.full((2, 1), torch.nan)}, "NaN"),
        ({"weight": torch.ones(2)}, "shape"),
        ({"weights": torch.ones(2, 1)}, "Did you mean 'weight'"),
        ({"weight": 1.0}, "no tensor"),
        ({}, "none of the parameters"),
        ([torch.ones(2, 1)], "must map"),
    ],
)
def test_add_refuses_bad_importances(importances, cause):
    penalty = Penalty(coin(), DiagonalFisher(), strength=1.0)
    with pytest.raises((ValueError, TypeError), match=cause):
        penalty.add(importances)
    assert penalty.tasks == 0


@pytest.mark.parametrize(
    "options",
    [
        {"strength": -1},
        {"strength": float("nan")},
        {"strength": "1"},
        {"strength": 1, "decay": 1.5},
        {"strength": 1, "anchors": "first"},
        {"strength": 1, "calibrate": "yes"},
    ],
)
def test_bad_settings_are_refused(options):
    with pytest.raises((ValueError, TypeError), match=f"`{list(options)[-1]}` must be"):
        Penalty(coin(), DiagonalFisher(), **options)


def test_a_bad_strength_is_refused_later_too():
    penalty = Penalty(coin(), DiagonalFisher(), strength=2)
    with pytest.raises(ValueError, match="non-negative"):
        penalty.strength = -1
    assert penalty.strength == 2


def test_describe_says_how_the_curvature_was_computed():
    model = mlp()
    penalty = Penalty(model, DiagonalFisher(max_examples=5), strength=7.0, anchors="each")
    for _ in range(2):
        penalty.consolidate([data()])
    for words in (
        "max_examples=5",
        "without replacement",
        "computed exactly",
        "strength=7",
        "anchors='each'",
        "1 to 2: 5 examples, Categorical",
        "0.weight (5, 4): fast rule (linear)",
        f"{(2 * 43 + 4) * 8} bytes",
    ):
        assert words in penalty.describe()


@pytest.mark.parametrize(
    ("merge", "anchors"), [(False, "latest"), (False, "each"), (True, "latest")]
)
def test_releasing_a_bias_again_and_again_keeps_every_task_of_the_weight(merge, anchors):
    model = nn.Linear(1, 2)
    nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
    penalty = Penalty(model, KroneckerFisher(merge=merge), strength=2.0, anchors=anchors)
    for _ in range(4):
        penalty.consolidate(ONE)
        penalty.release("bias")
    penalty.load_state_dict(penalty.state_dict())
    model.weight.data[0] = 3.0
    assert value(penalty) == pytest.approx(4 * 0.25 * 3.0**2)  # a fair coin's Fisher is 1/4
