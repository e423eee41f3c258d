"""What `make gpu` checks. The model is on a GPU if there is one, and its data starts on the CPU."""

import copy

import pytest
import torch
from torch.nn import functional as F

import limpet
from limpet.support.seeding import seeded
from tests.helpers import ESTIMATORS, assert_same, consolidate, data, mlp, shake
from tests.integrations import tiny_language as tiny
from tests.integrations import two_tasks as two
from tests.integrations.test_max_drift import writer
from tests.limit import test_drift_limit as by_hand
from tests.repairing.test_repair import classifiers, draw, kl

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LIMIT = 0.05
pytestmark = pytest.mark.filterwarnings("ignore::limpet.errors.PulledBackWarning")

# The eigenvector's iteration stops at a tolerance, from a start that the device may draw.
EXACT = {name: each for name, each in ESTIMATORS.items() if name != "eigenvector"}
EXACT["low rank"] = limpet.KroneckerFisher(rank=8)


@pytest.mark.parametrize("name", EXACT)
def test_a_penalty_has_the_gradient_that_it_has_on_the_cpu(name, tmp_path):
    start, (x, y), found = mlp(), data(), []
    moved = shake(copy.deepcopy(start)).state_dict()
    for device in ("cpu", DEVICE):
        torch.manual_seed(0)
        model = copy.deepcopy(start).to(device)
        penalty = limpet.Penalty(model, EXACT[name], strength=2.0)
        consolidate(penalty, model, x.to(device), y.to(device))
        penalty.save(tmp_path / "penalty.safetensors")
        penalty.load(tmp_path / "penalty.safetensors")
        model.load_state_dict(moved)
        penalty.backward()
        found.append({key: p.grad.cpu() for key, p in model.named_parameters()})
    assert_same(found[1], found[0], 1e-6)


def test_a_limit_holds_in_a_loop_and_resumes():
    model, new = by_hand.network().to(DEVICE), [each.to(DEVICE) for each in by_hand.task()]
    limit, resumed = (limpet.DriftLimit(model, by_hand.kept(), LIMIT, new=[new]) for _ in range(2))
    by_hand.train(model, limit, 150, new)
    drift = limit.finish().drift
    resumed.load_state_dict(limit.state_dict())
    assert resumed.report().drift == pytest.approx(drift, rel=1e-3)
    assert 0.4 * LIMIT < by_hand.true_drift(by_hand.network(), model.cpu(), 0.0) < 1.15 * LIMIT


@pytest.mark.parametrize("adapter", [{}, {"r": 2}], ids=["whole", "lora"])
@pytest.mark.parametrize("precision", ["float32", "bf16", "fp16"])
def test_the_trainer_keeps_the_limit_on_the_models_own_text(tmp_path, precision, adapter):
    if precision == "fp16" and DEVICE == "cpu":
        pytest.skip("loss scaling needs a GPU")
    model, witness = tiny.model(**adapter), tiny.Witness(tiny.model(), tiny.tokenizer())
    mixed = {} if precision == "float32" else {precision: True}
    trainer = writer(tmp_path, model, use_cpu=DEVICE == "cpu", **mixed)
    trainer.train()
    assert model.device.type == DEVICE
    assert trainer.drift() <= LIMIT
    trained = tiny.model(**adapter)  # without the trainer's autocast
    trained.load_state_dict(model.state_dict())
    assert LIMIT / 4 < witness(trained.eval()) < 1.3 * LIMIT


def test_lightning_keeps_the_limit(tmp_path):
    module = two.Module()
    two.fit(tmp_path, two.callback(), module=module, accelerator=DEVICE, devices=1, max_epochs=10)
    two.assert_near_the_limit(module.net)


def test_repair_and_compare_agree_with_brute_force():
    base, tuned, new, keep = classifiers()
    report = limpet.repair(tuned.to(DEVICE), new, keep, base.to(DEVICE))
    assert report.within_limit
    true = kl(base, tuned, draw(4096, new=False).to(DEVICE))
    assert 0.02 < true < 1.1 * LIMIT
    assert limpet.compare(base, tuned, keep).drift == pytest.approx(true, rel=0.25)


def test_reading_data_leaves_the_devices_random_stream_alone():
    def noise():
        return F.dropout(torch.ones(64, device=DEVICE))

    torch.manual_seed(1)
    expected = noise()
    torch.manual_seed(1)
    with seeded():
        first = noise()
    assert noise().equal(expected)
    with seeded():
        assert noise().equal(first)
