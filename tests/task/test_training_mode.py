"""A parameter that training reaches is measured, whatever shortcut evaluation mode takes."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import limpet
from limpet.errors import NotHeldWarning
from tests.helpers import Net, column, gaussian_fisher, times

pytestmark = pytest.mark.filterwarnings("error")


class Cached(nn.Module):
    """w · x + 3 · table, with the last term kept in evaluation mode, as LeViT keeps its biases."""

    def __init__(self, also=lambda model, x: 0):
        super().__init__()
        self.w, self.table, self.cache, self.also = times(), nn.Parameter(torch.ones(1)), {}, also

    def train(self, mode=True):
        if mode:
            self.cache = {}
        return super().train(mode)

    def forward(self, x):
        if not self.training and "bias" not in self.cache:
            self.cache["bias"] = 3 * self.table
        bias = 3 * self.table if self.training else self.cache["bias"]
        return F.dropout(self.w(x), 0.5, self.training) + bias + self.also(self, x)


def validated(model):
    with torch.no_grad():
        model.eval()(column(1))
    return model


def test_a_cache_that_validation_filled():
    model = validated(Cached())
    cached = model.cache["bias"]
    assert gaussian_fisher(model, [column(1, 2)], "table") == pytest.approx(9)
    assert gaussian_fisher(model, [column(1, 2)], "w.weight") == pytest.approx(2.5)
    assert model.cache["bias"] is cached
    assert not model.training


def test_a_cache_beside_another_use_of_the_parameter():
    model = validated(Cached(lambda model, x: model.table))
    assert gaussian_fisher(model, [column(1, 2)], "table") == pytest.approx(16)


def test_a_cache_that_only_a_later_length_finds_filled():
    def by_length(m, x):
        if m.training or x.shape[1] not in m.cache:
            m.cache[x.shape[1]] = x.shape[1] * m.table
        return m.w(x).sum(1) + m.cache[x.shape[1]]

    model = Net(by_length, w=times(), table=torch.ones(1), cache={3: torch.tensor([3.0])})
    loader = [torch.ones(2, 1, 1), torch.ones(2, 3, 1)]
    assert gaussian_fisher(model, loader, "table") == pytest.approx(5)


def test_a_cache_in_a_buffer():
    def folded(m, x):
        return x * (m.gain.exp() if m.training else m.folded) + m.w(x)

    model = Net(folded, w=times(), gain=torch.zeros(1))
    model.register_buffer("folded", torch.ones(1))
    assert gaussian_fisher(model, [column(2)], "gain") == pytest.approx(4)


def test_a_stale_cache_is_named():
    model = validated(Cached())
    nn.init.constant_(model.table, 2)
    with pytest.warns(NotHeldWarning, match=r"'table'.*cached"):
        gaussian_fisher(model, [column(1, 2)], "table")


def energy_and_force(model, x):
    x = x.detach().requires_grad_()
    energy = model.w(x**2 / 2)
    (slope,) = torch.autograd.grad(energy.sum(), x, create_graph=model.training, retain_graph=True)
    return torch.cat([energy, -slope], dim=1)


@pytest.mark.parametrize(("outputs", "expected"), [(slice(2), 8), (slice(1, 2), 4)])
@pytest.mark.parametrize("labels", [False, True])
def test_forces_with_a_graph_only_in_training(outputs, expected, labels):
    model, x = Net(lambda m, x: energy_and_force(m, x)[:, outputs], w=times()), column(2, 2, -2)
    loader = [(x, torch.zeros(3, 2)[:, outputs]) if labels else x]
    assert gaussian_fisher(model, loader, "w.weight") == pytest.approx(expected)


@pytest.mark.parametrize(
    "child", [nn.Sequential(), nn.Linear(1, 1), nn.Dropout(), nn.BatchNorm1d(1), nn.ModuleList()]
)
def test_forces_whose_graph_follows_a_child_modules_flag(child):
    def forward(model, x):
        model.training = model.child.training
        return energy_and_force(model, model.norm(x))

    model = Net(forward, w=times(), child=child, norm=nn.BatchNorm1d(1, eps=1e-12))
    assert gaussian_fisher(model, [column(2, 2, -2)], "w.weight") == pytest.approx(8)
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_forces_under_noise_are_named():
    def noisy(model, x):
        return energy_and_force(model, x + torch.randn_like(x) if model.training else x)[:, 1:]

    model = Net(lambda m, x: noisy(m, x) + m.w(x), w=times())
    with pytest.warns(NotHeldWarning, match=r"'w\.weight'.*create_graph=True"):
        gaussian_fisher(model, [column(2)], "w.weight")


def test_a_body_that_runs_without_a_graph_in_evaluation_mode():
    def thrifty(m, x):
        with torch.set_grad_enabled(m.training):
            hidden = m.body(x)
        return m.head(hidden)

    model = Net(thrifty, body=times(), head=times(3))
    assert gaussian_fisher(model, [column(1, 1)], "body.weight") == pytest.approx(9)


def test_an_adapter_that_eval_has_merged_away_is_named():
    class Merging(nn.Linear):
        def __init__(self):
            super().__init__(1, 1)
            self.change, self.merged = nn.Parameter(torch.ones(1, 1)), False

        def train(self, mode=True):
            if mode == self.merged:
                self.weight.data += self.change * (-1 if mode else 1)
                self.merged = not mode
            return super().train(mode)

        def forward(self, x):
            return super().forward(x) + (0 if self.merged else x @ self.change)

    model = Merging().eval()
    weight = model.weight.clone()
    with pytest.warns(NotHeldWarning, match=r"'change'.*model\.train\(\)"):
        gaussian_fisher(model, [column(2)], "change")
    assert torch.equal(model.weight, weight)
    assert gaussian_fisher(model.train(), [column(2)], "change") == pytest.approx(4)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def with_a_mask_token(m, x):
    return m.w(x) + (m.spare * np.random.rand() * random.random() if m.training else 0)


def with_a_momentum_copy(m, x):
    if m.training:
        m.steps = m.steps + 1
        m.seen.add_(1)
        m.spare.data.lerp_(m.w.weight[0], 0.5)
    return m.w(x)


def needing_labels(m, x):
    assert not m.training
    return m.w(x)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.w(x),
        lambda m, x: m.w(x) + m.w(x).detach(),
        lambda m, x: m.w(x) + (m.w(x).round() - m.w(x)).detach(),
        lambda m, x: Doubled.apply(m.w(x)) / 2,
        lambda m, x: m.w(x) + F.dropout(x, 0.5, training=True),
        lambda m, x: m.w(x) * torch.from_numpy(np.ones(1, np.float32)),
        with_a_mask_token,
        with_a_momentum_copy,
        needing_labels,
    ],
)
def test_no_false_alarm_and_no_trace(function):
    model = Net(function, w=times(), spare=torch.zeros(1), steps=0)
    model.register_buffer("seen", torch.zeros(1))
    streams = random.getstate(), np.random.get_state()[2]
    assert gaussian_fisher(model, [column(1, 2)], "w.weight") == pytest.approx(2.5)
    assert (model.spare.item(), model.steps, model.seen.item()) == (0, 0, 0)
    assert (random.getstate(), np.random.get_state()[2]) == streams


def test_only_frozen_weights_that_the_outputs_depend_on_are_missed_once_they_train():
    heads = nn.ModuleList([times(), times()])
    model = Net(lambda m, x: [head(m.body(x)) for head in m.heads][0], body=times(), heads=heads)  # noqa: RUF015
    model.requires_grad_(False).heads[0].requires_grad_()
    penalty = limpet.Penalty(model, limpet.DiagonalFisher(), strength=1.0)
    penalty.consolidate([column(1, 2)], likelihood=limpet.Gaussian())
    heads[1].requires_grad_()
    penalty()
    model.body.requires_grad_()
    with pytest.warns(NotHeldWarning, match=r"'body\.weight' \(1 weights"):
        penalty()
