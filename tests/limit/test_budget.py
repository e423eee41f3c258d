import copy
import warnings
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import limpet
from limpet import errors
from limpet.drift.statistics import Estimate
from limpet.limit.controller import Controller
from tests.drift.test_drift import divergences, through_a_file
from tests.helpers import mlp, shake

LIMIT = 0.05


class Run:
    """A classifier learns random labels on inputs that lie beside the old ones."""

    def __init__(self, strength=1.0, limit=LIMIT, taught=False, model=None, **options):
        torch.manual_seed(0)
        self.model = model or shake(mlp(6, 12, 3, dtype=torch.float32))
        self.start = copy.deepcopy(self.model).eval()
        old, held_out, self.fresh = torch.randn(3, 600, 6)
        self.new = torch.randn(32, 6) + 2, torch.randint(3, (32,))
        self.penalty = limpet.Penalty(self.model, limpet.KroneckerFisher(), strength=strength)
        self.penalty.consolidate([old])
        if taught:
            options |= {"teacher": limpet.Drift(self.model, [old]), "pace": 32}
        drift = limpet.Drift(self.model, held_out.split(200))
        self.budget = limpet.Budget(self.penalty, drift, limit=limit, **options)
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01)

    def loss(self):
        return F.cross_entropy(self.model(self.new[0]), self.new[1])

    def train(self, steps, *, free=False):
        for _ in range(steps):
            self.optimizer.zero_grad()
            (self.loss() + self.budget.loss()).backward()
            if not free:
                self.penalty.backward()
            self.optimizer.step()
            if not free:
                self.budget.step()
        return self

    @property
    def true_drift(self):
        return divergences(self.start(self.fresh), self.model(self.fresh)).mean().item()

    @property
    def weights(self):
        return [parameter.detach().clone() for parameter in self.model.parameters()]


@pytest.mark.parametrize("taught", [False, True])
def test_feedback_alone_keeps_the_limit_and_learns_more_than_going_back(taught):
    steered, free = Run(taught=taught).train(150), Run().train(150, free=True)
    assert free.true_drift > 4 * LIMIT
    assert 0.5 * LIMIT < steered.true_drift < 1.15 * LIMIT
    with pytest.warns(errors.PulledBackWarning):
        free.budget.finish()
    assert steered.loss() < free.loss() - 0.05


def test_the_strength_that_it_began_with_does_not_matter():
    weak, strong = (Run(strength).train(20) for strength in (0.0, 1e8))
    assert weak.penalty.strength > 0
    assert weak.budget.history == strong.budget.history


def test_a_limit_that_is_never_neared_changes_nothing_and_is_seldom_measured():
    loose, free = Run(limit=100.0, taught=True).train(100), Run().train(100, free=True)
    assert loose.budget.finish() == loose.budget.drift()
    torch.testing.assert_close(loose.weights, free.weights, rtol=0, atol=0)
    assert len([entry for entry in loose.budget.history if entry.step > 32]) <= 5


def test_every_sets_the_steps_between_measurements():
    run = Run(every=7).train(22)
    assert [entry.step for entry in run.budget.history] == [7, 14, 21]
    assert run.budget.history[-1].strength == run.penalty.strength > 0


def test_finish_goes_back_along_the_line_and_says_how_far():
    run = Run().train(60, free=True)
    trained, start = run.weights, list(run.start.parameters())
    with pytest.warns(errors.PulledBackWarning) as said:
        drift = run.budget.finish()
    assert 0.9 * LIMIT <= drift == run.budget.drift() <= LIMIT
    share = ((run.weights[0] - start[0]).norm() / (trained[0] - start[0]).norm()).item()
    torch.testing.assert_close(
        run.weights, [a.lerp(b, share) for a, b in zip(start, trained, strict=True)]
    )
    assert f"{1 - share:.1%}" in str(said[0].message)
    with warnings.catch_warnings(action="error"):
        assert run.budget.finish() == drift


@pytest.mark.parametrize("cause", ["does not hold", "batch norm"])
def test_a_limit_out_of_reach_is_an_error_that_leaves_the_weights(cause):
    middle = nn.BatchNorm1d(12) if cause == "batch norm" else nn.Tanh()
    run = Run(limit=1e-3, model=nn.Sequential(nn.Linear(6, 12), middle, nn.Linear(12, 3)))
    run.train(40, free=True)
    if cause == "does not hold":
        run.penalty.release(["2.weight", "2.bias"])
    trained = run.weights
    with (
        warnings.catch_warnings(action="ignore"),
        pytest.raises(errors.OverLimitError, match=cause),
    ):
        run.budget.finish()
    torch.testing.assert_close(run.weights, trained, rtol=0, atol=0)


def test_a_resumed_run_equals_an_unbroken_one():
    unbroken, resumed = Run(taught=True).train(13), Run(5.0, taught=True)
    for part in ("model", "optimizer", "budget"):
        getattr(resumed, part).load_state_dict(through_a_file(getattr(unbroken, part).state_dict()))
    assert unbroken.train(20).budget.history == resumed.train(20).budget.history
    torch.testing.assert_close(resumed.weights, unbroken.weights, rtol=0, atol=0)


def test_wrong_arguments_are_refused():
    run = Run()
    penalty, drift = run.penalty, run.budget.drift
    for limit in (0, -1, float("nan"), float("inf"), "0.05", True, None):
        with pytest.raises(errors.ArgumentError, match="limit"):
            limpet.Budget(penalty, drift, limit=limit)
    with pytest.raises(errors.BadValueError, match="another model"):
        limpet.Budget(penalty, limpet.Drift(run.start, [run.fresh]), limit=1)
    with pytest.raises(errors.BadValueError, match="other inputs"):
        limpet.Budget(penalty, drift, limit=1, teacher=drift)
    with pytest.raises(errors.BadValueError, match="holds nothing"):
        limpet.Budget(limpet.Penalty(run.model, limpet.Identity(), strength=1), drift, limit=1)


@pytest.mark.parametrize(("first", "late_passes"), [(1.0, 10), (8.0, 40)])
def test_a_small_multiplier_distils_seldom_once_it_has_settled(first, late_passes, monkeypatch):
    model = nn.Linear(4, 3)
    drift, teacher = (limpet.Drift(model, [torch.randn(200, 4)]) for _ in range(2))
    at_target = torch.tensor(0.85 * LIMIT, requires_grad=True)
    monkeypatch.setattr(teacher, "loss", lambda *_, **__: at_target)
    monkeypatch.setattr(drift, "measure", lambda *_, **__: Estimate(at_target.item(), 0, 1))
    budget, weights = limpet.Budget(None, drift, limit=LIMIT, teacher=teacher, first=first), []
    for _ in range(180):
        weights.append(budget.loss().item() / at_target.item())
        budget.step()
    assert sum(map(bool, weights[20:60])) == pytest.approx(20, abs=1)
    assert sum(map(bool, weights[100:])) == pytest.approx(late_passes, abs=1)
    assert sum(weights[100:]) / 80 == pytest.approx(budget.multiplier, rel=0.1)


def test_a_long_run_distils_less_and_keeps_the_limit():
    short, long = (Run(taught=True, steps=steps).train(256) for steps in (64, 256))
    distilled = [run.budget._progress.distilled for run in (short, long)]
    assert distilled[1] < 0.7 * distilled[0]
    assert 0.5 * LIMIT < long.true_drift < 1.1 * LIMIT


def test_a_multiplier_that_clipping_would_undo_gets_the_full_pace():
    def pace(steps, integral):
        return replace(Controller.for_run(steps, 1), ratio=1.5, integral=integral, age=20).pace()

    assert pace(1000, 2.0) == 0.5 * pace(64, 2.0)
    assert pace(1000, 7.0) == pace(64, 7.0)
