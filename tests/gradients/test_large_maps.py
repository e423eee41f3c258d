"""On large maps, per-example gradients come from one grouped convolution."""

import pytest
import torch
from torch import nn

import limpet
from tests import reference
from tests.helpers import TOLERANCE, Counted, Net, assert_same, treatments

CONVOLUTIONS = {
    "plain": (lambda m, x: m.a(x), {"padding": 1}),
    "groups": (lambda m, x: m.a(x), {"groups": 2, "stride": (1, 2), "dilation": (2, 1)}),
    "depthwise": (lambda m, x: m.a(x), {"groups": 4, "padding": (2, 0)}),
    "twice": (lambda m, x: m.a(m.a(x).tanh()), {}),
    "frames": (lambda m, x: m.a(x.view(-1, 4, 20, 20)).view(len(x), 4, -1, 18), {}),
    "channels last": (lambda m, x: m.a(x.contiguous(memory_format=torch.channels_last)), {}),
}


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_it_gives_the_reference_without_patches(name):
    convolve, options = CONVOLUTIONS[name]
    layers = {"a": nn.Conv2d(4, 4, 3, **options), "head": nn.Linear(4, 3)}
    model = Net(lambda m, x: m.head(convolve(m, x).relu().mean((2, 3))), **layers)
    x = torch.randn(7, 4, 20, 40) + torch.randn(7, 4, 1, 1)
    with Counted() as counted:
        found = limpet.importance(model, [x], parameters=["a.weight"])
    expected = {
        "a.weight": reference.fisher(model, x, torch.zeros(7, dtype=torch.long))["a.weight"]
    }
    assert_same(found, expected, TOLERANCE[torch.float32])
    assert not counted.calls["bmm"]
    assert "fast rule (convolution)" in treatments(model, [x])["a.weight"]
