"""A user's method, on the hooks."""

import sys

import pytest

from limpet.errors import ExtensionError
from limpet.lab import resolve, run

HEAD = "import torch, limpet\nfrom limpet.lab import Method\n\nclass Mine(Method):\n"
SHORT = {"tasks": 2, "steps": 2, "hidden": 8}
HOOKS = "estimator start start_task added_loss after_backward after_step end_task consolidate"
LISTENING = f"""    heard = []
    def batches(self, experience, batches):
        self.heard.append("batches")
        return batches

for hook in {HOOKS.split()}:
    setattr(Mine, hook, lambda self, *_, hook=hook: self.heard.append(hook))
"""


@pytest.fixture
def mine(write_module, tmp_path, monkeypatch):
    def make(body):
        module = write_module(HEAD + body)
        monkeypatch.syspath_prepend(tmp_path)
        return f"{module}:Mine"

    return make


def test_the_hooks_are_called_in_their_order(mine):
    name = mine(LISTENING)
    run(resolve("permuted-digits", name, **SHORT))
    steps = ["added_loss", "after_backward", "after_step"] * 2
    task = ["start_task", "batches", *steps, "end_task"]
    heard = sys.modules[name.partition(":")[0]].Mine.heard
    assert heard == ["estimator", "start", *task, "consolidate", *task]


def test_a_method_that_names_an_estimator_equals_the_built_in_one(mine, tuned):
    name = mine("    def estimator(self): return limpet.DiagonalFisher('sample', max_examples=50)")
    choices = {**SHORT, "steps": 10, "strength": 30}
    ours = run(resolve("permuted-digits", "ewc-sample", max_examples=50, **choices))
    theirs = run(resolve("permuted-digits", name, **choices))
    for key in ("accuracy", "state_bytes", "curvature"):
        assert theirs[key] == ours[key]


@pytest.mark.parametrize("own", [None, 100])
def test_max_examples_holds_for_an_estimator_that_never_reads_it(mine, own):
    name = mine(f"    def estimator(self): return limpet.DiagonalFisher(max_examples={own})")
    choices = {**SHORT, "max_examples": 50, "curvature_batch_size": 32}
    assert "50 examples" in run(resolve("permuted-digits", name, **choices))["penalty"]


def test_a_users_estimator_always_gets_the_optimizer(mine):
    name = mine(
        "    def estimator(self): return Reading()\n"
        "class Reading(limpet.Identity):\n"
        "    def estimate(self, task):\n"
        "        Mine.steps = [int(each['step']) for each in task.optimizer.state.values()]\n"
        "        return super().estimate(task)"
    )
    run(resolve("permuted-digits", name, **SHORT))
    assert sys.modules[name.partition(":")[0]].Mine.steps == [2] * 4


def test_a_dry_run_fails_where_the_first_consolidation_would(mine, command, tmp_path):
    name = mine("    def consolidate(self, experience): raise ValueError('no curvature')")
    (tmp_path / "it.toml").write_text(f'benchmark = "permuted-digits"\nmethods = "{name}"')
    status, _, err = command("sweep", tmp_path / "it.toml", "--dry-run")
    assert (status, "no curvature" in err) == (1, True)


def test_gradients_that_a_hook_clears_move_nothing(mine):
    name = mine("    def after_backward(self): self.model.zero_grad()")
    record = run(resolve("permuted-digits", name, **SHORT))
    assert record["accuracy"] == [record["untrained_accuracy"]] * 2


def test_old_examples_in_the_batches_must_be_declared(mine, mnist_dir):
    name = mine("    def batches(self, experience, batches): return experience.mixed()")
    with pytest.raises(ExtensionError, match="replays = True"):
        run(resolve("split-mnist", name, **SHORT), data_dir=mnist_dir)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("    options = {'rate': 1.0}", "can't have an option 'rate'"),
        ("    options = {'size': None}", "needs a default"),
        ("    defaults = {'size': 1}", "misplaces a setting"),
        ("    pass\nMine = 3", "no subclass of limpet.lab.Method"),
        ("    pass\nimport nothing_of_the_kind", "can't be imported"),
        ("    def __init__(self, size): pass", "without arguments"),
        (
            "    def added_loss(self, outputs): pass",
            r"added_loss\(self, experience, inputs, labels",
        ),
        ("    def after_stp(self): pass", "'after_step'"),
    ],
)
def test_a_mistake_in_the_class_is_named_before_any_run(mine, body, message):
    with pytest.raises(ValueError, match=message):
        resolve("permuted-digits", mine(body))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("    def added_loss(self, experience, x, y, outputs): return outputs.sum(1)", "a scalar"),
        (
            "    def added_loss(self, experience, x, y, outputs): return outputs.sum().item()",
            "scalar",
        ),
        ("    def batches(self, experience, batches): pass", "Return batches"),
    ],
)
def test_a_hook_that_returns_the_wrong_thing_is_named(mine, body, message):
    with pytest.raises(ExtensionError, match=message):
        run(resolve("permuted-digits", mine(body), **SHORT))


def test_batch_norm_follows_each_task_without_a_warning(write_module, tmp_path, monkeypatch):
    layers = "nn.Flatten(), nn.BatchNorm1d(64), nn.Linear(64, outputs)"
    module = write_module(
        f"from torch import nn\ndef build(outputs): return nn.Sequential({layers})"
    )
    monkeypatch.syspath_prepend(tmp_path)
    settings = resolve("permuted-digits", "l2", model=f"{module}:build", **SHORT)
    assert run(settings)["warnings"] == []
