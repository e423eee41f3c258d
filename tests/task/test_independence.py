"""A model that couples the examples of a batch gets an error or a warning, and no other does."""

import pytest
import torch
from torch import nn

import limpet
from tests import recipes, reference, zoo
from tests.helpers import Net, assert_same, column, gaussian_fisher, mlp, times

pytestmark = pytest.mark.filterwarnings("error")

NEIGHBOURS = {
    "all": lambda x: x.mean(0),
    "earlier": lambda x: x.cumsum(0) - x,
    "later": lambda x: x.flip(0).cumsum(0).flip(0) - x,
}


def coupled(neighbours, weight=1.0):
    """The outputs are the inputs, plus `weight` times a function of the batch."""
    model = Net(lambda m, x: m.a(x + weight * NEIGHBOURS[neighbours](x)), a=zoo.linear(bias=False))
    nn.init.eye_(model.a.weight)
    return model


def test_batch_statistics_are_refused_by_name():
    model = zoo.stack(zoo.linear(), nn.BatchNorm1d(4, track_running_stats=False))
    with pytest.raises(ValueError, match=r"'body\.1'.*running statistics"):
        limpet.importance(model, [torch.randn(4, 4)])


@pytest.mark.parametrize("labels", [[0, 1], [0, 1, 2], [0, 1, -100], [0, -100, 2], [0, 1, 2, 3]])
@pytest.mark.parametrize("neighbours", NEIGHBOURS)
def test_clear_coupling_is_refused_whichever_way_it_runs(neighbours, labels):
    with pytest.raises(ValueError, match="couples the examples"):
        limpet.importance(coupled(neighbours), [(torch.eye(len(labels), 4), torch.tensor(labels))])


@pytest.mark.parametrize("neighbours", NEIGHBOURS)
def test_weak_coupling_is_refused_in_float64_and_warned_of_in_float32(neighbours):
    model, x = coupled(neighbours, weight=0.003), torch.eye(3, 4)
    with pytest.warns(UserWarning, match="probably couples the examples"):
        limpet.importance(model, [x])
    with pytest.raises(ValueError, match="couples the examples"):
        limpet.importance(model.double(), [x.double()])


@pytest.mark.parametrize("neighbours", NEIGHBOURS)
def test_no_initialisation_lets_coupling_pass_in_silence(neighbours):
    batch = torch.randn(3, 4, 4), torch.tensor([0, 1, -100])
    for _ in range(300):
        model = zoo.net(lambda m, x: m.a(x + NEIGHBOURS[neighbours](x)), a=zoo.linear())
        with pytest.raises((ValueError, UserWarning), match="couples the examples"):
            limpet.importance(model, [batch])


def test_rounding_that_depends_on_the_batch_size_is_no_coupling():
    def two_kernels(m, x):
        return m.a(x if len(x) > 1 else x.bfloat16().to(x))

    model, x = Net(two_kernels, a=zoo.linear()), torch.randn(3, 4)
    assert (model(x)[1] - model(x[1:2])[0]).abs().max() > 3e-4
    assert_same(limpet.importance(model, [x]), reference.fisher(model, x, None), 1e-2)


@pytest.mark.parametrize("noise", [1e-3, 10.0])
def test_noise_is_no_coupling(noise):
    model = Net(lambda m, x: m.a(x) + noise * torch.randn_like(x), a=zoo.linear())
    assert limpet.importance(model, [torch.randn(3, 4)])["a.weight"].all()


def capacity(model, x):
    return model.w(x) * (torch.arange(len(x)) < 4)[:, None]


def first_three(model, x):
    served = torch.where(x[:, 0] > 0)[0][:3]
    return torch.zeros_like(x).index_add(0, served, model.w(x[served]))


def routed(most):
    """Two experts, w · x and 2 w · x, each of which takes at most `most` examples."""

    def experts(model, x):
        chosen = torch.nn.functional.one_hot((x[:, 0] > 0).long(), 2)
        served = chosen * (chosen.cumsum(0) <= most)
        return model.w(x) * (served @ torch.tensor([[1], [2]]))

    return experts


SIGNS = [1, -1] * 20
ON_PURPOSE = {
    "capacity": (capacity, [column(*[1] * 12)], 4 / 12),
    "capacity in a later batch": (capacity, [column(1, 1, 1), column(*[1] * 9)], 7 / 12),
    "one expert overflows late": (routed(3), [column(*SIGNS[:6]), column(*[1] * 4, -1)], 28 / 11),
    "a capacity by slicing": (first_three, [column(1, -1, 1, -1), column(1, 1, 1, 1)], 5 / 8),
    "the batch's largest, late": (
        lambda m, x: m.w(x) / x.max().clamp_min(1),
        [column(1, 1, 1), column(2, 2, 4)],
        4.5 / 6,
    ),
    "scores against the batch": (lambda m, x: m.w(x) @ x.T, [column(*[1] * 6)], 6),
    "behind noise": (
        lambda m, x: m.w(x - x.mean()) + torch.randn_like(x),
        [column(0, 2, 4, 6, 8, 10)],
        35 / 3,
    ),
    "a mean over the batch": (lambda m, x: m.w(x) / len(x), [column(2, 2), column(3)], 11 / 3),
    "mixed after the layer": (lambda m, x: m.w(x) + m.w(x).roll(1, 0), [column(1, 2, 4)], 70 / 3),
}


@pytest.mark.parametrize("name", ON_PURPOSE)
def test_coupling_is_refused_unless_batches_are_whole(name):
    function, loader, expected = ON_PURPOSE[name]
    model = Net(function, w=times())
    with pytest.raises(ValueError, match=r"couples the examples.*whole_batches=True"):
        gaussian_fisher(model, loader, "w.weight")
    actual = gaussian_fisher(model, loader, "w.weight", whole_batches=True)
    assert actual == pytest.approx(expected)


def test_a_softmax_over_the_batch_is_refused_for_its_coupling():
    model, x = Net(lambda m, x: m.w(x) @ x.T, w=times()), column(1, 0, -1, 2, -2, 0.5)
    with pytest.raises(ValueError, match="couples the examples"):
        limpet.importance(model, [x])
    expected = recipes.softmax_fisher(model, lambda: model(x))
    assert_same(limpet.importance(model, [x], whole_batches=True), expected, 1e-5)


def test_batch_statistics_are_measured_on_whole_batches():
    model = zoo.stack(zoo.linear(), nn.BatchNorm1d(4, track_running_stats=False)).double()
    x = torch.randn(4, 4).double()
    expected = recipes.softmax_fisher(model, lambda: model(x))
    assert_same(limpet.importance(model, [x], whole_batches=True), expected)


def test_an_expert_that_never_overflows_is_no_coupling():
    model = Net(routed(20), w=times())
    assert gaussian_fisher(model, [column(*SIGNS)] * 2, "w.weight") == pytest.approx(2.5)


def test_dropout_left_on_is_no_coupling():
    model = Net(lambda m, x: nn.functional.dropout(m.w(x), 0.5, training=True), w=times())
    assert gaussian_fisher(model, [torch.ones(4000, 1)], "w.weight") == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize("size", [2, 3, 4, 6])
def test_as_many_classes_as_examples_is_no_coupling(size):
    model, x = mlp(size, size), torch.randn(size, size).double()
    assert_same(limpet.importance(model, [x]), reference.fisher(model, x, None))


def test_autocast_that_rounds_a_batch_differently_is_no_coupling():
    layer = nn.Linear(1, 1)
    nn.init.constant_(layer.weight, 1 + 2**-7)
    nn.init.constant_(layer.bias, -12.5)

    def mixed(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            return model(x.transpose(0, 1)).transpose(0, 1).float(), None

    actual = gaussian_fisher(layer, [torch.full((3, 2, 1), 12.5625)], forward=mixed)
    assert actual == pytest.approx(2 * 12.5625**2, rel=0.02)


def test_an_expert_that_overflows_on_the_tokens_of_a_later_batch():
    model = Net(lambda m, x: routed(100)(m, x.view(-1, 1)).view_as(x), w=times())
    even = column(*SIGNS).expand(4, -1, -1).contiguous()
    assert gaussian_fisher(model, [even] * 3, "w.weight") == pytest.approx(100)
    with pytest.raises(ValueError, match="couples the examples"):
        gaussian_fisher(model, [even, even, even.abs()], "w.weight")
