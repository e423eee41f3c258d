"""Kronecker factors, where theory makes them exact and against their definition."""

import copy
import warnings

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

import limpet
from limpet import KroneckerFisher
from limpet.gradients import kronecker_sums, moments
from tests import reference, zoo
from tests.helpers import Net, assert_same, batches, data, mlp, shake, treatments, value


def form_and_step(model, loader, estimator, layer, **options):
    """Δᵀ C Δ for a random step Δ of one layer, and that step over all the parameters."""
    model = copy.deepcopy(model)
    penalty = limpet.Penalty(model, estimator, strength=2.0)
    penalty.consolidate(loader, **options)
    before = reference.flatten(model.parameters())
    shake(model.get_submodule(layer))
    return value(penalty), reference.flatten(model.parameters()) - before


@pytest.mark.parametrize("layer", ["0", "2"])
@pytest.mark.parametrize("kind", ["exact", "empirical"])
@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli", "gaussian"])
def test_one_example_is_exact(likelihood, kind, layer):
    model, (x, y) = mlp(), data(1)
    y = y if likelihood == "categorical" else torch.rand(1, 3).round()
    options = {"likelihood": getattr(limpet, likelihood.title())()}
    form, step = form_and_step(model, [(x, y)], KroneckerFisher(kind), layer, **options)
    fisher = reference.dense_fisher(model, x, y, kind, likelihood)
    assert form == pytest.approx(float(step @ fisher @ step))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Linear(3, 2), (4, 3)),
        (lambda: nn.Linear(200, 2), (200,)),
        (zoo.Conv1D, (2, 4)),
        (
            lambda: Net(lambda m, x: m.a(x.transpose(0, 1)).transpose(0, 1), a=nn.Linear(3, 2)),
            (5, 3),
        ),
        (lambda: nn.Conv1d(2, 3, 2, dilation=2, bias=False), (2, 5)),
        (lambda: nn.Conv2d(4, 2, (2, 3), stride=2, padding=1, groups=2), (4, 3, 4)),
        (lambda: nn.Conv3d(2, 2, 2), (2, 2, 3, 3)),
    ],
)
def test_a_last_layer_under_a_gaussian_is_exact(layer, shape):
    model, x = layer().double(), torch.randn(5, *shape).double()
    options = {"likelihood": limpet.Gaussian()}
    form, step = form_and_step(model, x.split(4), KroneckerFisher(), "", **options)
    fisher = reference.dense_fisher(model, x, None, likelihood="gaussian")
    assert form == pytest.approx(float(step @ fisher @ step))
    diagonal = limpet.importance(model, [x], KroneckerFisher(), **options)
    torch.testing.assert_close(reference.flatten(diagonal.values()), fisher.diagonal())


@pytest.mark.parametrize("rank", [None, 4])
@pytest.mark.parametrize("shape", [(6,), (6, 4)])
def test_a_weighted_last_layer_under_a_gaussian_is_exact(shape, rank):
    model, x, weights = mlp(3, 2), torch.randn(*shape, 3).double(), torch.rand(shape).double() / 9
    weights.view(-1)[1], weights[4:] = 0, 1
    options = {"likelihood": limpet.Gaussian(), "forward": lambda m, b: (m(b[0]), None, b[1])}
    fisher = KroneckerFisher(rank=rank)
    form, step = form_and_step(model, batches(4, x, weights), fisher, "", **options)
    moved = F.linear(x, step[:6].view(2, 3), step[6:])
    assert form == pytest.approx(float((weights * moved.square().sum(-1)).sum() / 6))


def test_a_hidden_convolution_has_the_defined_factors():
    rest = nn.Sequential(nn.Tanh(), nn.Flatten(), nn.Linear(18, 3))
    model, x = nn.Sequential(nn.Conv2d(2, 3, 2), rest).double(), torch.randn(5, 2, 3, 4).double()
    patches = F.pad(F.unfold(x, 2).mT.flatten(0, 1), (0, 1), value=1)
    hidden = model[0](x).detach().requires_grad_()
    log_p, outputs = rest(hidden).log_softmax(1), 0
    for label in range(3):
        (delta,) = torch.autograd.grad(log_p[:, label].sum(), hidden, retain_graph=True)
        outputs += torch.einsum("n,nahw,nbhw->ab", log_p[:, label].exp().detach(), delta, delta) / 5
    form, step = form_and_step(model, x.split(2), KroneckerFisher(), "0")
    change = torch.cat([step[:24].view(3, 8), step[24:27, None]], 1)
    expected = (change.T @ outputs @ change @ (patches.T @ patches / len(patches))).trace()
    assert form == pytest.approx(float(expected))


def test_sampled_factors_tend_to_the_exact_ones():
    model, (x, _) = mlp(), data(1)
    form, step = form_and_step(model, [x.repeat(40_000, 1)], KroneckerFisher("sample"), "0")
    assert form == pytest.approx(float(step @ reference.dense_fisher(model, x, None) @ step), 0.03)


def test_padding_adds_nothing():
    model = mlp()
    x, y = torch.randn(3, 6, 4).double(), torch.randint(3, (3, 6))
    lengths = [2, 6, 4]
    trimmed = [(x[n : n + 1, :t], y[n : n + 1, :t].clone()) for n, t in enumerate(lengths)]
    y[torch.arange(6) >= torch.tensor(lengths)[:, None]] = -100
    padded = limpet.importance(model, [(x, y)], KroneckerFisher())
    assert_same(padded, limpet.importance(model, trimmed, KroneckerFisher()))


@pytest.mark.parametrize(
    ("name", "parameter", "reason"),
    [
        ("layer norm", "body.1.weight", "not the weight or bias"),
        ("embedding", "body.0.weight", "not the weight or bias"),
        ("called twice", "a.weight", "more than once"),
        ("transposed 2d", "body.0.weight", "transposed"),
        ("pruned", "body.0.weight_orig", "transformed"),
        ("bilinear", "a.weight", "general path"),
    ],
)
def test_what_cannot_be_factored_gets_the_diagonal(name, parameter, reason):
    builder, kind = zoo.MODELS[name]
    model, x = builder().double(), zoo.inputs(kind, 5, torch.float64)
    expected = reference.fisher(model, x, None)[parameter]
    how = treatments(model, [x], KroneckerFisher())
    assert how[parameter].startswith("diagonal Fisher")
    assert reason in how[parameter]
    assert how["head.weight"].startswith("Kronecker")
    actual = limpet.importance(model, [x], KroneckerFisher())[parameter]
    torch.testing.assert_close(actual, expected)


def test_a_side_too_wide_gets_the_diagonal(monkeypatch):
    monkeypatch.setattr(kronecker_sums, "WIDEST_SIDE", 5)
    with pytest.warns(UserWarning, match=r"'0\.weight'.*would not fit") as caught:
        how = treatments(mlp(6, 5, 3), [data(features=6)] * 3, KroneckerFisher())
    assert len(caught) == 1
    assert "too wide" in how["0.weight"]
    assert how["2.weight"].startswith("Kronecker")


def test_large_factors_are_announced_before_they_are_allocated(monkeypatch):
    monkeypatch.setattr(kronecker_sums, "MANY_BYTES", 100)
    monkeypatch.delattr(moments.OuterProducts, "add")
    size = 8 * ((6 + 1) ** 2 + 5**2 + (5 + 1) ** 2 + 3**2)
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match=f"{size} bytes"):
        limpet.importance(mlp(6, 5, 3), [data(features=6)], KroneckerFisher())


@pytest.mark.parametrize("merge", [False, True])
def test_sequential_least_squares_reaches_the_joint_solution(merge):
    model = nn.Linear(3, 2).double()
    tasks = [
        (torch.randn(9, 3).double() * (t + 1) + t, torch.randn(9, 2).double()) for t in range(3)
    ]
    penalty = limpet.Penalty(model, KroneckerFisher(merge=merge), strength=1.0)
    for x, y in tasks:
        optimizer = torch.optim.LBFGS(
            model.parameters(), max_iter=500, tolerance_change=0, line_search_fn="strong_wolfe"
        )

        def closure(x=x, y=y):
            model.zero_grad()
            loss = (model(x) - y).square().sum(1).mean() / 2 + penalty()
            loss.backward()
            return loss

        optimizer.step(closure)
        penalty.consolidate(batches(4, x, y), likelihood=limpet.Gaussian())
    x, y = map(torch.cat, zip(*tasks, strict=True))
    joint = torch.linalg.lstsq(F.pad(x, (0, 1), value=1), y).solution.T
    actual = torch.cat([model.weight, model.bias[:, None]], 1)
    torch.testing.assert_close(actual, joint, atol=1e-5, rtol=0)


def test_it_follows_the_true_divergence_better_than_the_diagonal():
    pixels, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels[:600] / 16), torch.tensor(labels[:600])
    model = mlp(64, 24, 10)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(80):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    penalties = [
        limpet.Penalty(model, estimator, strength=1.0)
        for estimator in (KroneckerFisher(), limpet.DiagonalFisher())
    ]
    for penalty in penalties:
        penalty.consolidate([x])
    trained, before = copy.deepcopy(model.state_dict()), model(x).detach().log_softmax(1)

    errors = torch.zeros(2)
    for _ in range(10):  # a step such as a new task takes: down the gradient of other data
        model.load_state_dict(trained)
        model.zero_grad()
        F.cross_entropy(model(x[:64, torch.randperm(64)]), y[:64]).backward()
        torch.optim.SGD(model.parameters(), 1e-3).step()
        after = model(x).detach().log_softmax(1)
        divergence = (before.exp() * (before - after)).sum(1).mean()
        errors += torch.stack([(p().detach() / divergence).log().abs() for p in penalties]) / 10
    assert errors[0] < errors[1] / 2


def test_merged_terms_cannot_have_anchors_of_their_own():
    with pytest.raises(ValueError, match="single anchor"):
        limpet.Penalty(mlp(), KroneckerFisher(merge=True), strength=1.0, anchors="each")
