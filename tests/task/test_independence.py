"""A model that couples the examples of a batch gets an error or a warning, and no other does."""

import pytest
import torch
from torch import nn

import limpet
from tests import reference, zoo
from tests.helpers import Net, assert_same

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
