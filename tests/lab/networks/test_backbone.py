import sys

import numpy as np
import pytest
import torch

from limpet.errors import BadValueError, MismatchError
from limpet.lab import OwnData, read_experiment, resolve, run, sweep
from limpet.lab.networks import features
from limpet.lab.reports.wording import protocol
from limpet.lab.runs import preparing
from limpet.lab.settings import Settings
from limpet.lab.user_code.importing import importing_from

SHORT = {"steps": 6, "rate": 0.05, "batch_size": 16}
MODULE = """
import torch
from torch import nn

SEEN = []

class Counted(nn.Flatten):
    def forward(self, inputs):
        SEEN.append(len(inputs))
        return super().forward(inputs)

LOADED = nn.Sequential(Counted(), nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Dropout(0.2))
LOADED[1].load_state_dict({"weight": torch.eye(5, 6), "bias": torch.zeros(5)})

def body():
    return LOADED

def head(input_shape, outputs):
    SEEN.append(input_shape)
    return nn.Linear(*input_shape, outputs)

def too_wide():
    return nn.Linear(7, 7)

def unpooled():
    return nn.Identity()

def weights():
    return LOADED.state_dict()

def sized(width):
    return LOADED
"""


@pytest.fixture
def module(tmp_path, write_module, monkeypatch):
    monkeypatch.setattr(features, "_KEPT", {})
    with importing_from(tmp_path):
        yield __import__(write_module(MODULE))


@pytest.fixture
def data(blobs):
    inputs, labels = blobs
    return OwnData({"x": inputs, "y": labels}, classes_per_task=2, scenario="class-incremental")


@pytest.fixture
def built(monkeypatch):
    """The backbones that runs put into their networks."""
    backbones, build = [], preparing.build_backbone

    def note(*arguments):
        backbones.append(build(*arguments))
        return backbones[-1]

    monkeypatch.setattr(preparing, "build_backbone", note)
    return backbones


def learned(data, method="none", **choices):
    return run(resolve(data, method, **SHORT, **choices), data=data)


@pytest.mark.parametrize("method", ["ewc-exact", "kronecker", "si", "lwf"])
def test_a_frozen_backbone_gives_the_run_of_its_features(module, data, blobs, monkeypatch, method):
    inputs, labels = blobs
    by_hand = {"x": inputs.reshape(-1, 6)[:, :5] / np.float32(1 + 1e-5) ** 0.5, "y": labels}
    by_hand = OwnData(by_hand, classes_per_task=2, scenario="class-incremental")
    expected = learned(by_hand, method, hidden=[])

    once = learned(data, method, backbone=module.body, freeze_backbone=True)
    monkeypatch.setattr(features, "_KEPT", {})
    monkeypatch.setattr(features, "KEPT_BYTES", 0)
    at_each_step = learned(data, method, backbone=module.body, freeze_backbone=True)

    assert once["accuracy"] == at_each_step["accuracy"] == expected["accuracy"]
    assert once["state_bytes"] == expected["state_bytes"]


def test_by_default_a_penalty_acts_on_a_frozen_backbone(module, data):
    frozen = {"backbone": module.body, "freeze_backbone": True}
    free, held = learned(data, **frozen), learned(data, "ewc-exact", strength=1e4, **frozen)
    assert held["accuracy"][-1] != free["accuracy"][-1]
    assert (free["settings"]["train_classes"], held["warnings"]) == ("all", [])


def test_a_penalty_that_cannot_act_says_so_and_no_wider_grid_is_advised(module, data, tmp_path):
    frozen = {"backbone": module.body, "freeze_backbone": True, "train_classes": "current"}
    experiment = {"data": data, "methods": "ewc-exact", "strengths": [1, 1e4], **frozen, **SHORT}
    row = sweep(experiment, tmp_path / "out")["ewc-exact"]
    assert (row.edge, "no effect" in row.remarks[0]) == (None, True)
    assert "nothing to protect" in row.final.records[0]["warnings"][0]


def test_runs_share_one_pass_of_a_frozen_backbone(module, data):
    for seed in range(3):
        learned(data, backbone=module.body, freeze_backbone=True, seed=seed)
    assert sum(module.SEEN) == 200 + 2  # two examples try it out


def test_kept_features_are_bounded_and_never_those_of_other_data(module, blobs, monkeypatch):
    monkeypatch.setattr(features, "KEPT_BYTES", 2 * 200 * 5 * 4)
    for shift in range(3):
        data = OwnData({"x": blobs[0] + shift, "y": blobs[1]}, classes_per_task=2)
        learned(data, backbone=module.body, freeze_backbone=True)
    assert sum(module.SEEN) == 3 * 202
    assert len(features._KEPT) == 2


@pytest.mark.parametrize("frozen", [True, False])
def test_only_an_unfrozen_backbone_moves_and_never_the_users_own(module, blobs, built, frozen):
    before = {name: each.clone() for name, each in module.LOADED.state_dict().items()}
    data = OwnData({"x": blobs[0], "y": blobs[1]}, permute=True)

    record = learned(data, "ewc-exact", tasks=2, backbone=module.body, freeze_backbone=frozen)

    assert record["status"] == "finished"
    for name, trained in built[0].body.state_dict().items():
        assert torch.equal(trained, before[name]) == frozen
        assert torch.equal(module.LOADED.state_dict()[name], before[name])


def test_augmented_examples_pass_through_a_frozen_backbone_at_each_step(module, blobs, built):
    class Noisy(torch.utils.data.TensorDataset):
        def __getitem__(self, number):
            example, label = super().__getitem__(number)
            return example + torch.rand(()), label

    data = OwnData(Noisy(*map(torch.from_numpy, blobs)), classes_per_task=2)
    learned(data, backbone=module.body, freeze_backbone=True)
    assert len(built) == 1
    assert not features._KEPT


def test_the_head_is_linear_or_as_hidden_or_model_say(module, data):
    def weights(**choices):
        choices |= {"backbone": module.body, "freeze_backbone": True}
        return learned(data, "lwf", **choices)["state_bytes"] // 4  # it keeps one copy

    assert weights() == weights(model=module.head) == 6 * 4
    assert (5,) in module.SEEN
    assert weights(hidden=3) == 6 * 3 + 4 * 4


def test_other_weights_are_another_run(module, data):
    settings = resolve(data, "none", backbone=module.body, **SHORT)
    assert Settings(**settings.to_dict()) == settings
    module.LOADED[2].running_mean += 1
    assert resolve(data, "none", backbone=module.body, **SHORT) != settings
    with pytest.raises(MismatchError, match="differs from the one"):
        run(settings, data=data)


def test_a_sweep_compares_frozen_with_unfrozen_and_says_which_is_which(module, data, tmp_path):
    experiment = {
        "data": data,
        "backbone": module.body,
        "methods": ["none", "probe"],
        "method": {"probe": {"method": "none", "freeze_backbone": True}},
        **SHORT,
    }
    told = protocol(sweep(read_experiment(experiment), tmp_path / "out"))
    assert "a linear head" in told
    assert f"none: backbone {module.__name__}:body, trained" in told
    assert f"probe: backbone {module.__name__}:body, frozen" in told


def test_a_tuned_strength_is_not_taken_for_a_backbone(module, tuned):
    tuned["permuted-digits"] = {"ewc-exact": [{"strength": 7, "when": {"hidden": []}}]}
    assert resolve("permuted-digits", "ewc-exact", backbone=module.body).strength_source == "guess"


def test_the_command_line_finds_one_in_the_current_folder(
    tmp_path, write_module, command, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert str(tmp_path) not in sys.path
    choice = f"backbone={write_module(MODULE)}:unpooled"
    status, out, _ = command("run", "permuted-digits", "--tasks=1", "--steps=1", "--set", choice)
    assert (status, "Error" in out) == (0, False)


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"backbone": "{}:too_wide"}, r"failed on float32 inputs, each of shape \(2, 3\)"),
        ({"backbone": "{}:unpooled"}, r"returned \(2, 2, 3\), not a vector"),
        ({"backbone": "{}:weights"}, "not a torch.nn.Module"),
        ({"backbone": "{}:sized"}, "Give each of its arguments a default"),
        ({"backbone": "{}:absent"}, "Check the backbone's name"),
        ({"backbone": "{}.py:body"}, "a function or class at the top level"),
        ({"backbone": "{}:body", "backbone_size": "64"}, "resize them in it"),
        ({"backbone": " "}, "a folder or module:function"),
        ({"freeze_backbone": "true"}, "freeze_backbone needs a backbone"),
    ],
)
def test_a_backbone_that_does_not_fit_is_told_why(module, data, choices, message):
    with pytest.raises(BadValueError, match=message):
        learned(data, **{key: each.format(module.__name__) for key, each in choices.items()})
