"""Custom backward passes that cannot be run twice, fill `.grad`, or have no derivative."""

import pytest
import torch
from torch import nn
from torch.autograd import Function

import limpet
from limpet.errors import UnsupportedError
from tests import reference
from tests.helpers import Net, assert_same, batches, data, trained_optimizer, treatments


def square(backward, save=lambda x: x):
    """x², whose backward is a function of (ctx, what was saved, the gradient)."""

    class Square(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(save(x))
            ctx.stack = [x.detach().clone()]
            return x**2

        @staticmethod
        def backward(ctx, gradient):
            return backward(ctx, ctx.saved_tensors[0], gradient)

    return Square.apply


def network(activation):
    """The residual addition hands one gradient to the function and to the layer beside it."""
    torch.manual_seed(0)
    parts = {"a": nn.Linear(4, 4), "b": nn.Linear(4, 4), "c": nn.Linear(4, 3)}
    return Net(lambda m, x: m.c(m.b(x) + activation(m.a(x))), **parts).double()


ONCE = {
    "overwrites what it saved": square(lambda _, x, g: x.data.mul_(2 * g).clone(), torch.clone),
    "overwrites its gradient": square(lambda _, x, g: g.mul_(2 * x)),
    "frees what it saved": square(lambda ctx, _, g: 2 * g * ctx.stack.pop()),
}


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("name", ONCE)
def test_a_backward_that_cannot_be_run_twice(name, whole):
    model, twin, (x, y) = network(ONCE[name]), network(torch.square), data()
    for estimator, expected in (
        (limpet.DiagonalFisher(), reference.fisher(twin, x, y)),
        (limpet.DiagonalFisher("batched", batch_size=3), reference.batched_fisher(twin, x, y, 3)),
    ):
        actual = limpet.importance(model, batches(5, x, y), estimator, whole_batches=whole)
        assert_same(actual, expected)


def test_a_first_batch_of_zeros_does_not_clear_a_backward():
    weight = nn.Linear(1, 1, bias=False)
    nn.init.ones_(weight.weight)
    apply = ONCE["overwrites what it saved"]
    model = Net(lambda m, x: apply(m.w(x)) * torch.tensor([1.0, 2.0]), w=weight)
    loader = [torch.zeros(1, 1), torch.ones(1, 1)]
    assert limpet.importance(model, loader, likelihood=limpet.Gaussian())["w.weight"] == 20 / 2


def test_a_sound_function_keeps_the_fast_rules():
    how = treatments(network(square(lambda _, x, g: 2 * x * g)), [data()])
    assert all(words.startswith("fast rule") for words in how.values())


class Recomputed(Function):
    """As a reversible layer does, it runs a backward pass of its own into `.grad`."""

    @staticmethod
    def forward(ctx, x, layer):
        ctx.x, ctx.layer = x.detach(), layer
        return layer(x).tanh()

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            x = ctx.x.clone().requires_grad_()
            ctx.layer(x).tanh().backward(gradient)
        return x.grad, None


class Returned(Function):
    """The same, but it is given the parameters and returns their gradients."""

    @staticmethod
    def forward(ctx, x, layer, *parameters):
        return Recomputed.forward(ctx, x, layer)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            x = ctx.x.clone().requires_grad_()
            found = torch.autograd.grad(ctx.layer(x).tanh(), [x, *ctx.layer.parameters()], gradient)
        return found[0], None, *found[1:]


def around(block):
    torch.manual_seed(0)
    parts = {"a": nn.Linear(4, 4), "b": nn.Linear(4, 4), "c": nn.Linear(4, 3)}
    return Net(lambda m, x: m.c(m.b(block(m.a(x), m.b))), **parts).double()


@pytest.mark.parametrize("only", [None, ["b.weight"]])
@pytest.mark.parametrize(
    "block", [Recomputed.apply, lambda x, layer: Returned.apply(x, layer, *layer.parameters())]
)
def test_a_backward_with_a_backward_pass_inside(block, only):
    model, (x, y), stepped = around(block), data(), []
    model.b.weight.grad = kept = torch.ones(4, 4).double()
    model.b.bias.register_post_accumulate_grad_hook(stepped.append)
    expected = reference.fisher(around(lambda x, layer: layer(x).tanh()), x, y)
    actual = limpet.importance(model, batches(4, x, y), parameters=only)
    assert_same(actual, {name: expected[name] for name in only or expected})
    assert model.b.weight.grad is kept
    assert (kept == 1).all()
    assert model.b.bias.grad is None
    assert not stepped


def hessian_free(model, dtype=torch.float64, **options):
    twin = network(torch.square).to(dtype)
    x, y = data(dtype=dtype)
    optimizer = trained_optimizer(twin, x, y)
    moved = torch.optim.Adam(model.to(dtype).parameters())
    moved.load_state_dict(optimizer.state_dict())
    return limpet.importance(model, [(x, y)], limpet.HessianFree(), optimizer=moved, **options)


OPAQUE = {
    "no graph to its input": square(lambda _, x, g: 2 * x.detach() * g),
    "no graph to its gradient": square(lambda _, x, g: 2 * x * g.detach()),
    "no graph at all": square(lambda _, x, g: torch.from_numpy((2 * x * g).detach().numpy())),
    "a slope saved by forward": square(lambda _, slope, g: slope * g, lambda x: 2 * x),
    "a tenth is missing": square(lambda _, x, g: (1.8 * x + 0.2 * x.detach()) * g),
    "overwrites what it saved": ONCE["overwrites what it saved"],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", OPAQUE)
def test_hessian_free_refuses_a_backward_without_a_derivative(name, dtype):
    with pytest.raises(UnsupportedError, match=r"second derivatives.*Square"):
        hessian_free(network(OPAQUE[name]), dtype)


def test_the_remedy_of_that_refusal_works():
    options = {"parameters": ["b.weight", "c.weight"]}
    actual = hessian_free(network(OPAQUE["no graph to its input"]), **options)
    assert_same(actual, hessian_free(network(torch.square), **options))


def elementwise(forward, slope):
    class Custom(Function):
        @staticmethod
        def forward(x):
            return forward(x)

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)

        @staticmethod
        def backward(ctx, gradient):
            return gradient * slope(*ctx.saved_tensors)

    return Custom.apply


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("custom", "plain"),
    [
        (elementwise(torch.sin, torch.cos), torch.sin),
        (elementwise(torch.relu, lambda x: x > 0), torch.relu),
        (elementwise(torch.round, torch.ones_like), lambda x: x + (x.round() - x).detach()),
    ],
)
def test_hessian_free_takes_a_differentiable_backward(custom, plain, dtype):
    assert_same(hessian_free(network(custom), dtype), hessian_free(network(plain), dtype), 1e-4)
