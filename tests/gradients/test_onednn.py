"""On a CPU in float32, per-example gradients come from one grouped convolution."""

from unittest.mock import Mock

import pytest
import torch
from torch import nn

import limpet
from limpet.gradients import position_pairs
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
ON_SMALL_MAPS = {
    **{name: CONVOLUTIONS[name] for name in ("plain", "twice", "channels last")},
    "strided": (lambda m, x: m.a(x), {"stride": 2, "padding": 1}),
    "rows left over": (lambda m, x: m.a(x), {"stride": (3, 2), "dilation": (1, 2)}),
    "dilated": (lambda m, x: m.a(x), {"dilation": (2, 1), "stride": (2, 3), "padding": (3, 0)}),
    "a row": (lambda m, x: m.a(x), {"kernel_size": (1, 4), "padding": (1, 2)}),
    "one place": (lambda m, x: m.a(x), {"kernel_size": (7, 10)}),
    "frames": (lambda m, x: m.a(x.view(-1, 32, 7, 5)).view(len(x), 32, -1, 3), {}),
}
ON_SMALLEST_MAPS = {
    "plain": (lambda m, x: m.a(x), {"padding": 1}, (4, 4)),
    "strided": (lambda m, x: m.a(x), {"stride": 2, "padding": 1}, (8, 6)),
    "dilated": (lambda m, x: m.a(x), {"kernel_size": (2, 3), "dilation": (3, 1)}, (6, 6)),
    "weights that meet only padding": (lambda m, x: m.a(x), {"padding": 1}, (1, 5)),
    "frames": (
        lambda m, x: m.a(x.view(-1, 32, 2, 3)).view(len(x), 40, -1, 3),
        {"padding": 1},
        (4, 3),
    ),
}
pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_large_maps_give_the_reference_without_patches(name):
    convolve, options = CONVOLUTIONS[name]
    assert_exact(convolve, nn.Conv2d(4, 4, 3, **options), (20, 40))


@pytest.mark.parametrize("name", ON_SMALL_MAPS)
def test_small_maps_give_the_reference_without_patches(name):
    convolve, options = ON_SMALL_MAPS[name]
    assert_exact(convolve, nn.Conv2d(32, 32, **{"kernel_size": 3} | options), (7, 10))


@pytest.mark.parametrize("classes", [10, 20])  # 9 passes together, and 16 + 3
@pytest.mark.parametrize("name", ON_SMALLEST_MAPS)
def test_many_passes_on_the_smallest_maps_give_the_reference_from_pairs(name, classes, monkeypatch):
    convolve, options, size = ON_SMALLEST_MAPS[name]
    spy = Mock(wraps=position_pairs.squared_gradients)
    monkeypatch.setattr(position_pairs, "squared_gradients", spy)
    assert_exact(convolve, nn.Conv2d(32, 40, **{"kernel_size": 3} | options), size, classes)
    assert spy.called


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_batch_norm_far_from_zero_keeps_its_digits(layout):
    norm = nn.BatchNorm2d(4)
    norm.running_mean += 30
    model = nn.Sequential(norm, nn.Tanh(), nn.Flatten(), nn.Linear(256, 3))
    x = (torch.randn(7, 4, 8, 8) + 30).contiguous(memory_format=layout)
    expected = reference.fisher(model, x, None)
    assert_same(limpet.importance(model, [x]), expected, TOLERANCE[torch.float32])


def assert_exact(convolve, layer, size, classes=6):  # 3 + 2 passes
    layers = {"a": layer, "head": nn.Linear(layer.out_channels, classes)}
    model = Net(lambda m, x: m.head(convolve(m, x).relu().mean((2, 3))), **layers)
    x = torch.randn(7, layer.in_channels, *size) + torch.randn(7, layer.in_channels, 1, 1)
    with Counted() as counted:
        found = limpet.importance(model, [x], parameters=["a.weight"])
    expected = {
        "a.weight": reference.fisher(model, x, torch.zeros(7, dtype=torch.long))["a.weight"]
    }
    assert_same(found, expected, TOLERANCE[torch.float32])
    assert not counted.calls["bmm"]
    assert "fast rule (convolution)" in treatments(model, [x])["a.weight"]
