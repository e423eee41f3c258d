"""Hessian-free curvature against a dense Hessian."""

import pytest
import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.utils.data import DataLoader, TensorDataset

import limpet
from limpet import HessianFree
from tests import reference, zoo
from tests.helpers import (
    ESTIMATORS,
    Counted,
    Net,
    batches,
    coin,
    data,
    mlp,
    shake,
    trained_optimizer,
)

EIGENVECTOR = HessianFree("eigenvector", tolerance=1e-9, max_iterations=2000)


def flat(model, loader, estimator, **options):
    return reference.flatten(limpet.importance(model, loader, estimator, **options).values())


def step_with(optimizer, model, gradients):
    for gradient in gradients:
        pieces = gradient.split([p.numel() for p in model.parameters()])
        for parameter, piece in zip(model.parameters(), pieces, strict=True):
            parameter.grad = piece.view_as(parameter).clone()
        optimizer.step()
    return optimizer


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize(
    ("make", "shares"),
    [
        (lambda p: torch.optim.Adam(p, 0.0, (0.5, 0.9)), (0.25, 0.5)),
        (lambda p: torch.optim.AdamW(p, 0.0, fused=True), (0.09, 0.1)),
        (lambda p: torch.optim.SGD(p, 0.0, momentum=0.8), (0.16, 0.2)),
    ],
)
def test_momentum_is_the_average_of_past_gradients(make, shares, normalize):
    model, (x, y) = mlp(), data()
    hessian = reference.dense_hessian(model, x, y)
    gradients = torch.randn(2, len(hessian)).double()
    optimizer = step_with(make(model.parameters()), model, gradients)
    vector = shares[0] * gradients[0] + shares[1] * gradients[1]
    vector = vector / vector.norm() if normalize else vector
    actual = flat(model, batches(3, x, y), HessianFree(normalize=normalize), optimizer=optimizer)
    torch.testing.assert_close(actual, (hessian @ vector).abs())


@pytest.mark.parametrize(
    "name",
    ["encoder", "lstm", "conv groups", "batch norm", "embedding sparse", "checkpoint", "experts"],
)
def test_products_on_any_model(name):
    builder, kind = zoo.MODELS[name]
    model, x, y = (
        shake(builder().double()),
        zoo.inputs(kind, 5, torch.float64),
        torch.randint(3, (5,)),
    )
    dense = model if name != "embedding sparse" else zoo.MODELS["embedding"][0]().double()
    dense.load_state_dict(model.state_dict())
    hessian = reference.dense_hessian(dense, x, y)
    vector = torch.randn(len(hessian)).double()
    optimizer = step_with(torch.optim.SGD(model.parameters(), 0.0, 0.5), model, [vector])
    actual = flat(model, batches(3, x, y), HessianFree(), optimizer=optimizer)
    torch.testing.assert_close(actual, (hessian @ vector / vector.norm()).abs())


@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli", "gaussian"])
def test_eigenvector(likelihood):
    model, (x, y) = mlp(), data()
    y = y if likelihood == "categorical" else torch.rand(7, 3).round().double()
    values, vectors = torch.linalg.eigh(reference.dense_hessian(model, x, y, likelihood))
    top = values.abs().argmax()
    options = {"likelihood": getattr(limpet, likelihood.title())()}
    actual = flat(model, batches(3, x, y), EIGENVECTOR, **options)
    torch.testing.assert_close(actual, (values[top] * vectors[:, top]).abs(), atol=1e-6, rtol=0)


def saddle(first, second):
    """At w = 0 and target 1, ½ (f − 1)² has the Hessian diag(first, second)."""
    curvatures = torch.tensor([first, second])
    model = Net(lambda m, x: -x * (curvatures * m.w**2).sum() / 2, w=torch.zeros(2))
    return model, [(torch.ones(2, 1), torch.ones(2, 1))]


def test_the_largest_eigenvalue_may_be_negative():
    model, loader = saddle(1.0, -3.0)
    penalty = limpet.Penalty(model, HessianFree("eigenvector"), strength=1.0)
    penalty.consolidate(loader, likelihood=limpet.Gaussian())
    assert penalty.importance()["w"].tolist() == pytest.approx([0, 3], abs=1e-3)
    assert "converged in" in penalty.describe()
    assert "eigenvalue -3" in penalty.describe()


def test_reaching_the_limit_is_reported():
    model, loader = saddle(3.0, -3.0)
    penalty = limpet.Penalty(model, HessianFree("eigenvector", max_iterations=5), strength=1.0)
    with pytest.warns(UserWarning, match="did not converge in 5 iterations"):
        penalty.consolidate(loader, likelihood=limpet.Gaussian())
    assert "did not converge" in penalty.describe()


@pytest.mark.parametrize("source", ["shuffled", "one-shot", "dropped"])
def test_every_iteration_sees_the_same_examples(source):
    model, (x, y) = mlp(), data(20)
    seen = []

    def forward(model, batch):
        if torch.is_grad_enabled():
            seen.extend(batch[0][:, 0].tolist())
        return model(batch[0]), batch[1]

    shuffled = DataLoader(TensorDataset(x, y), 8, True, drop_last=True, generator=torch.Generator())
    loader = iter(batches(3, x, y)) if source == "one-shot" else shuffled
    estimator = HessianFree("eigenvector", max_examples=None if source == "dropped" else 6)
    limpet.importance(model, loader, estimator, forward=forward)
    count = 16 if source == "dropped" else 6
    assert len(set(seen)) == count
    assert len(seen) > 3 * count


def test_data_that_cannot_be_read_twice_is_refused():
    class Fresh:
        def __iter__(self):
            self.shift = getattr(self, "shift", 0) + 1
            yield x + self.shift, y

    model, (x, y) = mlp(), data()
    for loader in (iter([(x, y)]), Fresh()):
        with pytest.raises(ValueError, match="max_examples"):
            limpet.importance(model, loader, EIGENVECTOR)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda p: None, "no optimizer"),
        (lambda p: torch.optim.RMSprop(p), "RMSprop"),
        (lambda p: torch.optim.SGD(p, 0.1), "momentum=0"),
        (lambda p: torch.optim.Adam(p), "zero or missing"),
        (lambda p: trained_optimizer(mlp(), *data()), "zero or missing"),
    ],
)
def test_an_optimizer_without_momentum_is_refused(make, cause):
    model = mlp()
    with pytest.raises((ValueError, TypeError), match=f"{cause}.*AdamW or SGD with momentum"):
        limpet.importance(model, [data()], HessianFree(), optimizer=make(model.parameters()))


def test_a_missing_second_derivative_is_an_error():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            return 2 * grad * ctx.saved_tensors[0]

    model = Net(lambda m, x: m.b(Square.apply(m.a(x))), a=nn.Linear(4, 4), b=nn.Linear(4, 3))
    with pytest.raises(ValueError, match="second derivatives"):
        limpet.importance(model.double(), [data()], EIGENVECTOR)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_does_not_underflow(dtype):
    """The Hessian's top eigenvalue is x² / 2, and its eigenvector (1, −1) / √2."""
    model, loader = coin(dtype), [(torch.full((1, 1), 1e-4, dtype=dtype), torch.tensor([0]))]
    weight = model.weight
    actual = flat(model, loader, HessianFree("eigenvector"))
    assert actual.tolist() == pytest.approx([5e-9 / 2**0.5] * 2, rel=0.01, abs=0)
    assert model.weight is weight


def test_calibration_replays_a_shuffled_loader_too():
    model, dataset = mlp(), TensorDataset(*data(20))
    loader = DataLoader(dataset, 8, True, drop_last=True, generator=torch.Generator())
    penalty = limpet.Penalty(model, HessianFree("eigenvector"), strength=1.0, calibrate=True)
    penalty.consolidate(loader)
    assert "16 examples" in penalty.describe()


@pytest.mark.parametrize("name", ["momentum", "eigenvector"])
def test_a_float32_model_needs_no_float64_which_mps_lacks(name):
    model, batch = mlp(dtype=torch.float32), data(dtype=torch.float32)
    optimizer = trained_optimizer(model, *batch)
    with Counted() as counted:
        limpet.importance(model, [batch], ESTIMATORS[name], optimizer=optimizer)
    assert counted.dtypes & {torch.float32, torch.float64} == {torch.float32}
