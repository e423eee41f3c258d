import copy
import io
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from torch import distributions as D
from torch import nn

import limpet
from limpet import errors
from tests.data.test_huggingface import gpt2, padded
from tests.helpers import Net, batches, data, mlp, shake


def divergences(then, now):
    """Of softmaxes, in float64."""
    then, now = then.detach().double().log_softmax(-1), now.double().log_softmax(-1)
    return (then.exp() * (then - now)).sum(-1)


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


FAMILIES = {
    "categorical": (None, lambda z: D.Categorical(logits=z)),
    "bernoulli": (limpet.Bernoulli(), lambda z: D.Bernoulli(logits=z)),
    "gaussian": (limpet.Gaussian(), lambda z: D.Normal(z, 1)),
}


@pytest.mark.parametrize("size", [1, 3, 7])
@pytest.mark.parametrize("name", FAMILIES)
def test_it_is_the_mean_divergence_from_then_to_now(name, size):
    likelihood, family = FAMILIES[name]
    model, (x, _) = mlp(), data()
    drift, then = limpet.Drift(model, iter(x.split(size)), likelihood=likelihood), model(x)
    assert drift() == pytest.approx(0, abs=1e-12)
    expected = D.kl_divergence(family(then), family(shake(model)(x))).mean()
    assert drift() == pytest.approx(expected.item())


@pytest.mark.parametrize("family", [D.Normal, D.Gamma])
def test_a_returned_distribution_is_remembered_and_stored(family):
    model = Net(lambda m, x: family(*m.net(x).exp().unbind(-1)), net=mlp(4, 2))
    x = data()[0]
    state, then = through_a_file(limpet.Drift(model, [x]).state_dict()), model(x)
    drift = limpet.Drift(shake(model), None)
    drift.load_state_dict(state)
    assert drift() == pytest.approx(D.kl_divergence(then, model(x)).mean().item())
    assert drift.loss(7).item() == pytest.approx(drift())


def test_it_is_a_mean_over_tokens_without_padding():
    model, batch = gpt2().eval(), padded()
    drift, then = limpet.Drift(model, [batch]), model(**batch).logits
    each = divergences(then, shake(model)(**batch).logits)[:, :-1]
    assert drift() == pytest.approx(each[batch["attention_mask"][:, 1:].bool()].mean().item())


def wide(spread, words=8000, shape=(6, 40)):
    model = nn.Linear(8, words)
    nn.init.normal_(model.weight, std=spread / 8**0.5)
    nn.init.zeros_(model.bias)
    return model, torch.randn(*shape, 8)


@pytest.mark.parametrize("spread", [0.0, 2.0, 12.0], ids=["flat", "language", "confident"])
@pytest.mark.parametrize("change", [0.002, 0.2, "a rare word"])
def test_a_wide_softmax_is_within_a_few_percent(spread, change):
    model, x = wide(spread)
    drift = limpet.Drift(model, [x], likelihood=limpet.Categorical(dim=-1))
    then = model(x)
    assert drift() == 0
    if change == "a rare word":
        model.bias.data[17] += 7 + spread
    else:
        shake(model, change)
    assert drift() == pytest.approx(divergences(then, model(x)).mean().item(), rel=0.06)


def test_a_wide_softmax_takes_little_memory_and_may_bar_words():
    model, x = wide(2.0, words=150_000, shape=(1, 64))
    model.bias.data[100:] = -torch.inf
    drift = limpet.Drift(model, [x], likelihood=limpet.Categorical(dim=-1))
    then = model(x)[..., :100]
    assert drift.state_bytes < 64 * 600
    expected = divergences(then, shake(model, 0.1)(x)[..., :100]).mean().item()
    assert drift() == pytest.approx(expected, rel=0.05)
    drift.loss().backward()
    assert model.weight.grad.isfinite().all()


def test_the_loss_takes_the_examples_in_turn_with_the_true_gradient():
    model, (x, y) = mlp(), data()
    drift, then = limpet.Drift(model, batches(3, x, y)), model(x)
    each = divergences(then, shake(model)(x))
    for rows in ([0, 1], [2, 3], [4, 5], [6, 0]):
        loss, expected = drift.loss(2), each[rows].mean()
        torch.testing.assert_close(loss, expected)
        torch.testing.assert_close(
            torch.autograd.grad(loss, model[0].weight),
            torch.autograd.grad(expected, model[0].weight, retain_graph=True),
        )


def test_the_loss_of_a_wide_softmax_heeds_the_mask_and_follows_the_true_gradient():
    model, x = wide(4.0, shape=(3, 30))
    mask = torch.rand(3, 30) < 0.7

    def forward(model, batch):
        return model(batch[0]), None, batch[1]

    drift = limpet.Drift(model, [(x, mask)], likelihood=limpet.Categorical(dim=-1), forward=forward)
    each = divergences(model(x), shake(model)(x))
    for row in range(3):
        loss, expected = drift.loss(), each[row][mask[row]].mean()
        assert loss.item() == pytest.approx(expected.item(), rel=0.1)
        (ours,) = torch.autograd.grad(loss, model.weight)
        (true,) = torch.autograd.grad(expected, model.weight, retain_graph=True)
        assert (ours - true).norm() < 0.15 * true.norm()


def test_it_has_no_side_effects_and_owns_its_batches():
    model = nn.Sequential(nn.ReLU(True), nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Dropout())
    x = torch.randn(7, 4)
    before, given, stream = copy.deepcopy(model.state_dict()), x.clone(), torch.get_rng_state()
    with torch.inference_mode():
        drift = limpet.Drift(model, [given])
    assert torch.equal(given, x)
    given.zero_()
    assert drift() == 0
    assert drift.loss().requires_grad
    assert all(module.training for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())
    assert torch.equal(torch.get_rng_state(), stream)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_model_that_is_always_random_has_not_drifted():
    model = Net(lambda m, x: m.net(x + torch.randn_like(x)), net=mlp())
    assert limpet.Drift(model, [data()])() == 0


def test_a_state_brings_its_own_batches_and_its_place():
    model, (x, y) = mlp(), data()
    drift = limpet.Drift(model, batches(3, x, y))
    drift.loss(2)
    other = limpet.Drift(shake(model), [data()])
    other.load_state_dict(through_a_file(drift.state_dict()))
    assert other() == drift() > 0
    assert other.loss(3) == drift.loss(3)
    for damaged in ({}, "text", {k: v for k, v in drift.state_dict().items() if "memory" not in k}):
        with pytest.raises(errors.UnreadableError):
            other.load_state_dict(damaged)
    assert other() == drift()


@dataclass
class Sample:
    x: torch.Tensor


def test_batches_that_cannot_be_stored_must_be_given_again():
    model, x = Net(lambda m, sample: m.net(sample.x), net=mlp()), data()[0]
    drift = limpet.Drift(model, [Sample(x)])
    same, other = (limpet.Drift(shake(model), [Sample(each)]) for each in (x, x + 1))
    same.load_state_dict(through_a_file(drift.state_dict()))
    assert same() == drift() > 0
    with pytest.raises(errors.MismatchError, match="same batches"):
        other.load_state_dict(drift.state_dict())


def test_what_it_cannot_measure_is_refused():
    model, (x, y) = mlp(), data()
    for nothing in ([], [(x, torch.full_like(y, -100))]):
        with pytest.raises(errors.BadValueError, match="nothing to remember"):
            limpet.Drift(model, nothing)
    with pytest.raises(errors.BadTypeError, match="iterable of batches"):
        limpet.Drift(model, x)
    with pytest.raises(errors.UnsupportedError, match="only losses"):
        limpet.Drift(model, [x], likelihood=limpet.Loss())
    drift = limpet.Drift(model, [x])
    model[-1] = nn.Linear(5, 2).double()
    with pytest.raises(errors.MismatchError, match="lacks some"):
        drift()


def test_a_measurement_reads_the_examples_asked_for_and_gives_its_standard_error():
    model, (x, y) = mlp(), data()
    drift, then = limpet.Drift(model, batches(3, x, y)), model(x)
    each = divergences(then, shake(model)(x)).detach()
    assert drift.examples == 7
    for examples, start, rows in ((None, 0, range(7)), (4, 12, [5, 6, 0, 1])):
        chosen = each[list(rows)]
        expected = chosen.mean().item(), chosen.std().item() / len(rows) ** 0.5, len(rows)
        assert drift.measure(examples, start=start) == pytest.approx(expected)


def test_a_loss_from_a_given_start_is_one_pass_and_leaves_the_turn_alone():
    model, (x, y), calls = mlp(), data(), []
    drift, then = limpet.Drift(model, batches(2, x, y)), model(x)
    each = divergences(then, shake(model)(x)).detach()
    model.register_forward_hook(lambda *_: calls.append(1))
    with torch.no_grad():
        torch.testing.assert_close(drift.loss(4, start=5), each[[5, 6, 0, 1]].mean())
    assert len(calls) == 1
    torch.testing.assert_close(drift.loss().detach(), each[0])


@pytest.mark.parametrize("is_written", [False, True])
def test_buffers_are_copied_only_for_a_model_that_writes_to_them(is_written):
    model = Net(lambda m, x: m.net(x) + (m.calls.add_(1) if is_written else m.calls), net=mlp())
    model.register_buffer("calls", torch.zeros(()))
    drift = limpet.Drift(model, [data()])
    with mock.patch("torch.equal", wraps=torch.equal) as compared:
        drift.loss()
    assert compared.called == is_written
    assert model.calls == 0
