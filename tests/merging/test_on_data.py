"""Merging on the experts' data, judged by brute force."""

import copy

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, kl_divergence
from torch.nn import functional as F

import limpet
from limpet.limit.projection import base_origins
from limpet.merging.on_data import Expert, merge_on_data

LIMIT = 0.02


def inputs(part, examples):
    """Each of three parts uses four of the twelve inputs."""
    return torch.randn(examples, 12) * (torch.arange(12) // 4 == part)


def labelled(model, part, examples):
    x = inputs(part, examples)
    return x, model(x).argmax(1)


def merged(base, experts, held_out):
    model = copy.deepcopy(base)
    named = {
        name: Expert(
            {model.weight: expert.weight.detach()},
            limpet.Keep([labelled(expert, part, 32) for _ in range(8)], held_out=[held_out[part]]),
        )
        for part, (name, expert) in enumerate(experts.items())
    }
    keep = {"old": limpet.Keep(list(inputs(2, 512).split(32)))}
    origins = base_origins(model, base)
    return model, merge_on_data(model, origins, named, keep, base=base, max_drift=LIMIT)


@pytest.fixture
def base():
    return nn.Linear(12, 3, bias=False)


@pytest.fixture
def experts(base):
    """Each has changed the columns of all three parts, so their sum ruins every task."""
    experts = {name: copy.deepcopy(base) for name in "ab"}
    for part, expert in enumerate(experts.values()):
        expert.weight.data += torch.randn(3, 12) * torch.where(torch.arange(12) // 4 == part, 2, 5)
    return experts


@torch.no_grad()
def gain(base, model, examples):
    x, y = examples
    return float(F.cross_entropy(base(x), y) - F.cross_entropy(model(x), y))


def test_each_expert_keeps_its_gain_within_the_limit_and_the_report_is_true(base, experts):
    held_out = [labelled(expert, part, 256) for part, expert in enumerate(experts.values())]
    model, report = merged(base, experts, held_out)
    summed = copy.deepcopy(base)
    summed.weight.data += sum(each.weight - base.weight for each in experts.values())
    for examples, (name, expert) in zip(held_out, experts.items(), strict=True):
        alone, kept = gain(base, expert, examples), gain(base, model, examples)
        assert gain(base, summed, examples) < 0.6 * alone < 0.95 * alone < kept
        expected = {"expert": alone, "merged": kept, "share": kept / alone}
        assert report.to_dict()["gains"][name] == pytest.approx(expected, rel=1e-3)
        assert f"keeps {kept / alone:.1%} of the gain of {name}" in " ".join(report.notes)
    assert report.damping > 0
    fresh = inputs(2, 4000)
    drift = kl_divergence(Categorical(logits=base(fresh)), Categorical(logits=model(fresh)))
    assert drift.mean() < 1.3 * LIMIT


def test_an_expert_that_gains_nothing_has_no_share(base, experts):
    held_out = [labelled(experts["a"], 0, 64), labelled(base, 1, 64)]
    _, report = merged(base, experts, held_out)
    assert report.gains["b"].share is None
    assert "b is no better than the base" in " ".join(report.notes)
    assert report.gains["a"].share > 0.9
