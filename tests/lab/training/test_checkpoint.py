import itertools
from types import SimpleNamespace

import pytest
import torch

from limpet.errors import MismatchError
from limpet.lab import Method, OwnData, resolve, run, sweep
from limpet.lab.training import checkpoint, sequence
from limpet.lab.training.learner import Learner

SHORT = {"tasks": 3, "steps": 5, "hidden": 8, "batch_size": 16, "max_examples": 40, "strength": 3}


class Killed(BaseException):
    pass


class Counting(Method):
    """Keeps state, and has no `state_dict`."""

    def start(self):
        self.steps = 0

    def added_loss(self, experience, inputs, labels, outputs):
        self.steps += 1
        return self.steps * outputs.square().mean()


def normalised_dropout(outputs):
    layers = [torch.nn.Flatten(), torch.nn.Linear(6, 8), torch.nn.BatchNorm1d(8)]
    return torch.nn.Sequential(*layers, torch.nn.Dropout(), torch.nn.Linear(8, outputs))


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 80

    def __getitem__(self, index):
        return torch.rand(6) + torch.eye(6)[index % 4], index % 4


@pytest.fixture
def steps(monkeypatch):
    """The weights after each step. A run is killed before the step numbered `steps.kill`."""

    class Steps(list):
        kill = None

    taken, step = Steps(), Learner.step

    def watched(learner, *arguments):
        if len(taken) == taken.kill:
            taken.kill = None
            raise Killed
        step(learner, *arguments)
        weights = learner.methods[0].model.state_dict().values()
        taken.append(torch.cat([each.flatten() for each in weights]))

    monkeypatch.setattr(Learner, "step", watched)
    monkeypatch.setattr(sequence, "_SECONDS_BETWEEN_REPORTS", -1)
    clock = SimpleNamespace(monotonic=itertools.count(step=1e4).__next__)
    monkeypatch.setattr(checkpoint, "time", clock)
    return taken


def check_resuming(steps, file, settings, kills, repeated=0, **options):
    whole, expected = run(settings, **options), torch.stack(steps)
    steps.clear()
    for steps.kill in kills:
        with pytest.raises(Killed):
            run(settings, checkpoint=file, **options)
    resumed = run(settings, checkpoint=file, **options)
    assert torch.equal(torch.stack(steps[repeated:]), expected)
    assert resumed | {"seconds": 0} == whole | {"seconds": 0}
    assert not file.exists()


@pytest.mark.parametrize(
    ("method", "choices"),
    [
        ("ewc-sample", {"restart_optimizer": False, "validation": 0.1}),
        ("hf-momentum", {"direction_decay": 0.7, "schedule": "cosine"}),
        ("joint", {"optimizer": "sgd"}),
        ("kronecker-rotated", {}),
        ("kronecker-preconditioned", {}),
        ("lwf+replay+si", {}),
        ("der", {"buffer_size": 40}),
    ],
)
def test_a_killed_run_resumes_at_its_step_with_the_same_weights(steps, tmp_path, method, choices):
    settings = resolve("permuted-digits", method, **SHORT, **choices)
    check_resuming(steps, tmp_path / "run", settings, kills=(2, 7, 10))


def test_dropout_batch_norm_and_augmentation_resume_too(steps, tmp_path):
    data = OwnData(Noisy(), classes_per_task=2)
    settings = resolve(data, "ewc-exact", steps=7, batch_size=16, model=normalised_dropout)
    check_resuming(steps, tmp_path / "run", settings, kills=(3, 10), data=data)


def test_a_users_method_without_a_state_dict_starts_again(steps, tmp_path):
    settings = resolve("permuted-digits", Counting, **SHORT)
    check_resuming(steps, tmp_path / "run", settings, kills=(7,), repeated=7)


def test_the_checkpoint_of_another_run_is_refused_and_kept(steps, tmp_path):
    steps.kill = 2
    with pytest.raises(Killed):
        run(resolve("permuted-digits", "none", **SHORT), checkpoint=tmp_path / "run")
    with pytest.raises(MismatchError, match="not a checkpoint of these settings"):
        run(resolve("permuted-digits", "l2", **SHORT), checkpoint=tmp_path / "run")
    assert (tmp_path / "run").exists()


def test_a_sweep_resumes_the_run_that_was_under_way(steps, tmp_path):
    experiment = {"benchmark": "permuted-digits", "methods": "l2", **SHORT}
    steps.kill = 7
    with pytest.raises(Killed):
        sweep(experiment, tmp_path)
    assert sweep(experiment, tmp_path).missing == 0
    assert len(steps) == 15
    assert [each.suffix for each in (tmp_path / "runs").iterdir()] == [".json"]
