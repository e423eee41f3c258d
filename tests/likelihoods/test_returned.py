"""`torch.distributions` objects as outputs, against PyTorch's own KL divergences and densities."""

import math

import pytest
import torch
from torch import distributions as D
from torch import nn

import limpet
from limpet import DiagonalFisher
from limpet.data.predictions import Predictor
from limpet.likelihoods import bind
from tests import reference
from tests.helpers import Net, assert_same, batches, column, mlp, times

pytestmark = pytest.mark.filterwarnings("error")


def normal(z):
    return D.Normal(z[:, :2], z[:, 2:].exp())


CLOSED = {
    "normal": normal,
    "independent normal": lambda z: D.Independent(normal(z), 1),
    "squeezed normal": lambda z: D.Normal(z[:, :1].squeeze(), z[:, 1:2].squeeze().exp()),
    "squashed normal": lambda z: D.TransformedDistribution(normal(z), [D.TanhTransform()]),
    "poisson": lambda z: D.Poisson(z.exp()),
    "bernoulli": lambda z: D.Bernoulli(logits=z),
    "bernoulli of probabilities": lambda z: D.Independent(D.Bernoulli(z.sigmoid()), 1),
    "categorical": lambda z: D.Categorical(logits=z),
    "categorical of probabilities": lambda z: D.Categorical(z.softmax(-1)),
    "two categoricals": lambda z: D.Independent(D.Categorical(logits=z.view(-1, 2, 2)), 1),
    "one hot": lambda z: D.OneHotCategorical(logits=z),
}
OPEN = {
    "beta": lambda z: D.Beta(2 + z[:, :2].exp(), 2 + z[:, 2:].exp()),
    "gamma": lambda z: D.Gamma(2 + z[:, 0].exp(), z[:, 1].exp()),
    "multivariate": lambda z: D.MultivariateNormal(z[:, :2], z[:, 2:].exp().diag_embed()),
    "shared covariance": lambda z: D.MultivariateNormal(z[:, :3], torch.eye(3).to(z) + 1),
}
MIXTURE = {
    "mixture": lambda z: D.MixtureSameFamily(D.Categorical(logits=z[:, :2]), normal(z.flip(1)))
}
HEADS = CLOSED | OPEN | MIXTURE


def policy(name):
    return Net(lambda m, x: HEADS[name](m.body(x)), body=mlp(3, 4))


def fisher_from_divergence(model, x):
    """The Fisher is the Hessian of the KL divergence at zero."""

    def diagonal(name, parameter):
        def divergence(values):
            moved = torch.func.functional_call(model, {name: values}, x)
            return D.kl_divergence(fixed, moved).sum() / len(x)

        with torch.no_grad():
            fixed = model(x)
        hessian = torch.autograd.functional.hessian(divergence, parameter.detach())
        return hessian.reshape(parameter.numel(), -1).diagonal().view_as(parameter)

    return {name: diagonal(name, parameter) for name, parameter in model.named_parameters()}


def test_a_normal_with_a_learned_variance():
    model = Net(
        lambda m, x: D.Normal(m.mean(x), (m.log_variance(x) / 2).exp()),
        mean=times(),
        log_variance=times(math.log(4)),
    )
    penalty = limpet.Penalty(model, DiagonalFisher(), strength=1.0)
    penalty.consolidate([column(1)])
    assert [values.item() for values in penalty.importance().values()] == pytest.approx([0.25, 0.5])
    assert "Normal distribution" in penalty.describe()


@pytest.mark.parametrize("name", CLOSED)
def test_the_exact_fisher(name):
    model, x = policy(name), torch.randn(4, 3).double()
    assert_same(limpet.importance(model, x.split(3)), fisher_from_divergence(model, x))


@pytest.mark.parametrize("name", HEADS)
def test_the_empirical_fisher(name):
    model, x = policy(name), torch.randn(4, 3).double()
    y = model(x).sample()
    gradients = (reference.gradient(model, model(x).log_prob(y)[n].sum()) for n in range(4))
    expected = reference.mean(({k: g**2 for k, g in each.items()} for each in gradients), 4)
    assert_same(limpet.importance(model, batches(3, x, y), DiagonalFisher("empirical")), expected)


@pytest.mark.parametrize("name", ["normal", "poisson", "two categoricals", *OPEN])
def test_the_sampled_fisher_tends_to_it_and_follows_the_generator(name):
    model, x = policy(name), torch.randn(2, 3).double()

    def sampled(copies, seed):
        generator, loader = torch.Generator().manual_seed(seed), [x.repeat(copies, 1)]
        return limpet.importance(model, loader, DiagonalFisher("sample"), generator=generator)

    assert_same(sampled(10_000, 0), fisher_from_divergence(model, x), 0.1)
    first, again, other = (sampled(4, seed)["body.0.weight"] for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.parametrize("name", [*CLOSED, *OPEN])
def test_the_divergence_is_pytorchs(name):
    models, x = [policy(name), policy(name)], torch.randn(4, 3).double()
    then, now = (Predictor(model, None)(x, 4) for model in models)
    then, now = bind(limpet.Categorical(), then.detached()), bind(limpet.Categorical(), now)
    expected = D.kl_divergence(*(model(x) for model in models)).mean()
    torch.testing.assert_close(now.divergence(then).sum() / now.predictions, expected)


def test_a_deviation_that_all_examples_share():
    def act(model, batch):
        return D.Independent(D.Normal(model.mean(batch), model.log_std.exp()), 1), None

    model = Net(None, mean=nn.Linear(1, 3, bias=False), log_std=torch.tensor([1, 2, 4.0]).log())
    actual = limpet.importance(model, [column(2, 2, 2)], forward=act)
    assert actual["mean.weight"].flatten().tolist() == pytest.approx([4, 1, 0.25])
    assert actual["log_std"].tolist() == pytest.approx([2, 2, 2])


def test_a_density_of_ones_own_is_not_taken_for_its_parents():
    class Doubled(D.Normal):
        def log_prob(self, value):
            return 2 * super().log_prob(value)

    model, loader = Net(lambda m, x: Doubled(m.w(x), 1), w=times()), [(column(1), column(2))]
    actual = limpet.importance(model, loader, DiagonalFisher("empirical"))
    assert actual["w.weight"].item() == pytest.approx(4)
    with pytest.raises(limpet.errors.UnsupportedError, match=r'closed form.*Doubled.*"sample"'):
        limpet.importance(model, loader)


def test_a_target_on_the_edge_matters_only_where_it_counts():
    model, x = policy("beta"), torch.randn(3, 3).double()
    y = torch.tensor([[0.5, 0.5], [0.2, 0.7], [0.0, 1.0]])
    assert limpet.importance(model, [(x, y)], DiagonalFisher("sample"))["body.0.bias"].all()
    empirical = DiagonalFisher("empirical")
    with pytest.raises(ValueError, match="edge of its support"):
        limpet.importance(model, [(x, y)], empirical)
    masked = limpet.importance(
        model,
        [(x, y - 9 * (y == 0))],
        empirical,
        forward=lambda m, b: (m(b[0]), b[1], b[1][:, 0] > 0),
    )
    two = limpet.importance(model, [(x[:2], y[:2])], empirical)
    assert_same(masked, {name: values * 2 / 3 for name, values in two.items()})


def test_the_examples_must_be_on_the_first_axis_of_the_batch_shape():
    model = Net(lambda m, x: D.Independent(D.Normal(m.w(x), 1), 2), w=times())
    with pytest.raises(ValueError, match="batch_shape"):
        limpet.importance(model, [column(1, 2, 3)])


@pytest.mark.parametrize("name", ["normal", "beta"])
def test_coupling_is_seen_through_a_distribution(name):
    model = Net(lambda m, x: HEADS[name](m.body(x - x.mean(0))), body=mlp(3, 4))
    with pytest.raises(ValueError, match="couples the examples"):
        limpet.importance(model, [torch.randn(6, 3).double()], DiagonalFisher("sample"))
