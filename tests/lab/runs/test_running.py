import json

import pytest
import torch

from limpet.lab import resolve, run
from limpet.lab.methods import METHODS
from limpet.lab.training.denormals import without_denormals

SHORT = {"tasks": 3, "steps": 25, "hidden": "16", "rate": 0.01}


def short_run(method, **choices):
    return run(resolve("permuted-digits", method, **{**SHORT, **choices}))


@pytest.mark.parametrize("calibrate", [False, True])
@pytest.mark.parametrize(
    "method", [name for name in METHODS if METHODS[name].overrides("estimator")]
)
def test_every_penalty_runs_and_changes_only_the_later_tasks(tuned, method, calibrate):
    record = short_run(method, calibrate=calibrate)
    plain = run(resolve("permuted-digits", "none", **_without_names(record["settings"])))
    assert record["status"] == "finished"
    assert record["accuracy"][0] == plain["accuracy"][0]
    assert record["accuracy"][-1] != plain["accuracy"][-1]
    assert record["state_bytes"] > 0 == plain["state_bytes"]
    assert record["curvature"]
    assert f"calibrate={calibrate}" in record["penalty"]
    assert json.loads(json.dumps(record, allow_nan=False)) == record


def _without_names(settings):
    return {key: value for key, value in settings.items() if key not in ("benchmark", "method")}


def test_a_seed_fixes_a_run_and_leaves_the_callers_random_stream():
    before = torch.get_rng_state()
    first = short_run("ewc-sample", seed=1, max_examples=50)["accuracy"]
    assert torch.equal(torch.get_rng_state(), before)
    torch.rand(1)
    assert short_run("ewc-sample", seed=1, max_examples=50)["accuracy"] == first
    assert short_run("ewc-sample", seed=2, max_examples=50)["accuracy"] != first


def test_the_summaries_follow_from_the_matrices():
    record = short_run("none", tasks=2, validation=0.2)
    (a, _), (b, c) = record["accuracy"]
    assert record["final_accuracy"] == pytest.approx((b + c) / 2)
    assert record["mean_accuracy"] == pytest.approx((a + (b + c) / 2) / 2)
    assert record["forgetting"] == pytest.approx(a - b)
    held_out = record["validation_accuracy"]
    assert held_out != record["accuracy"]
    assert record["final_validation_accuracy"] == pytest.approx(sum(held_out[-1]) / 2)


def test_cheap_scoring_leaves_final_accuracy_and_forgetting_exact():
    full, cheap = short_run("none"), short_run("none", interim_examples=10, score_unseen=False)
    assert cheap["accuracy"][0][1:] == [None, None]
    assert cheap["accuracy"][1][0] % 10 == 0
    assert cheap["accuracy"][-1] == full["accuracy"][-1]
    assert cheap["forgetting"] == full["forgetting"]


def test_no_curvature_is_measured_after_the_last_task():
    record = short_run("ewc-exact", tasks=1)
    assert (record["state_bytes"], record["seconds"]["curvature"]) == (0, 0)


def test_a_blow_up_is_a_record():
    record = short_run("l2", optimizer="sgd", strength=1e12, validation=0.1)
    assert record["status"] == "diverged"
    assert record["divergence"].startswith("Task 2")
    assert len(record["accuracy"]) == 1
    assert record["final_accuracy"] is record["final_validation_accuracy"] is None
    assert json.loads(json.dumps(record, allow_nan=False)) == record


def test_an_unconverged_power_iteration_is_in_the_record():
    record = short_run("hf-eigenvector", tasks=2, max_iterations=2, tolerance=1e-9)
    assert any("max_iterations" in warning for warning in record["warnings"])


@pytest.mark.parametrize("name", ["split-mnist", "single-head-mnist", "permuted-mnist"])
def test_joint_training_keeps_every_task(mnist_dir, name):
    # A few steps are too few for Adam's old state to fade.
    record = run(resolve(name, "joint", restart_optimizer=True, **SHORT), data_dir=mnist_dir)
    assert min(record["accuracy"][-1]) > 80
    assert mnist_dir.name.split()[0] not in json.dumps(record, ensure_ascii=False)


def test_split_cifar_runs_with_a_penalty(cifar_dir):
    settings = resolve("split-cifar10", "ewc-exact", tasks=2, steps=2, hidden="4,8")
    heard = []
    record = run(settings, data_dir=cifar_dir, progress=heard.append)
    assert (record["status"], record["state_bytes"] > 0) == ("finished", True)
    assert heard == sorted(heard)
    assert heard[-1] == 1


def test_all_threads_flush_denormals_and_only_during_the_work():
    tiny = torch.full((2**18,), 1e-30)

    def denormals(_=None):
        return int((tiny * 1e-10).view(torch.int32).count_nonzero())

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert [denormals(), without_denormals(denormals), denormals()] == [2**18, 0, 2**18]
    finally:
        torch.set_num_threads(threads)


def test_on_real_mnist_one_softmax_over_all_classes_forgets_everything(real_data):
    settings = resolve("disjoint-mnist", "none", steps=150, train_classes="all")
    (learned, _), (kept, last) = run(settings, data_dir=real_data)["accuracy"]
    assert min(learned, last) > 90
    assert kept < 2


def test_a_run_that_cannot_fit_in_memory_says_so(monkeypatch):
    monkeypatch.setattr("limpet.lab.networks.built_in.network_for", lambda *_: torch.empty(2**58))
    with pytest.raises(ValueError, match="does not fit in memory"):
        short_run("none")
