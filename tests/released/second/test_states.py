"""Penalties, drifts and budgets that the second release saved open, with the values they had."""

import pytest
import torch
from safetensors.torch import load_file
from torch.distributions import Categorical, kl_divergence

from limpet import errors
from tests.released.penalties import dense, learn, readings, settle
from tests.released.second import penalties
from tests.released.second.penalties import CASES, DRIFTS, FILES, LIMIT

READINGS = load_file(FILES / "readings.safetensors")


def opened(name, file=None):
    penalty = CASES[name].fresh()
    penalty.load(file or FILES / f"penalty-{name}.safetensors")
    settle(penalty.model, 3)
    return penalty


def assert_released_readings(penalty, name):
    released = {k.partition("/")[2]: v for k, v in READINGS.items() if k.startswith(f"{name}/")}
    assert released["value"] > 0
    torch.testing.assert_close(readings(penalty), released, rtol=2e-4, atol=2e-6)


@pytest.mark.parametrize("name", CASES)
def test_a_penalty_opens_is_saved_again_and_takes_another_task(name, tmp_path):
    penalty = opened(name)
    assert_released_readings(penalty, name)
    penalty.save(tmp_path / "again.safetensors")
    assert_released_readings(opened(name, tmp_path / "again.safetensors"), name)
    learn(penalty, 3)
    assert penalty.tasks == 3


def test_a_stored_fingerprint_refuses_another_base():
    penalty = CASES["fingerprint"].fresh()
    penalty.model[0].weight.data += 0.1
    with pytest.raises(errors.MismatchError):
        penalty.load(FILES / "penalty-fingerprint.safetensors")


@pytest.mark.parametrize("name", DRIFTS)
def test_a_drift_opens_and_is_saved_again(name):
    state = torch.load(FILES / f"drift-{name}.pt", weights_only=True)
    for _ in range(2):
        drift = penalties.drift_of(name, empty=True)
        settle(drift.model, 1)
        drift.load_state_dict(state)
        assert drift() == pytest.approx(READINGS[f"drift-{name}"].item(), rel=1e-3)
        state = drift.state_dict()


def divergence(original, tuned):
    return kl_divergence(Categorical(logits=original), Categorical(logits=tuned))


@pytest.mark.filterwarnings("ignore::limpet.errors.PulledBackWarning")
@pytest.mark.parametrize("name", ["alone", "teacher"])
def test_a_budget_goes_on_and_ends_within_the_limit_of_the_original_model(name):
    saved = torch.load(FILES / f"budget-{name}.pt", weights_only=True)
    budget = penalties.budget_of(teacher=name == "teacher", stage=5)
    model = budget.penalty.model
    model.load_state_dict(saved["model"])
    budget.penalty.load_state_dict(saved["penalty"])
    budget.load_state_dict(saved["budget"])
    assert budget.drift() == pytest.approx(saved["drift"], rel=1e-3)
    assert budget.penalty.strength == pytest.approx(saved["strength"])
    assert [(each.step, each.drift, each.strength) for each in budget.history] == saved["history"]

    penalties.train(budget, 12)
    budget.finish()
    assert budget.history[-1].step == 24
    fresh = penalties.old_inputs(4000, 9)
    drift = divergence(settle(dense(), 0)(fresh), model(fresh)).mean()
    assert LIMIT / 4 < drift < 1.3 * LIMIT
