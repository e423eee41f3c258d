import hashlib
import tarfile

import numpy as np
import pytest
import torch
from torch import nn

from limpet.errors import BadValueError, UnreadableError
from limpet.lab import resolve, run
from limpet.lab.data import cifar
from limpet.lab.networks import features
from limpet.lab.training.learner import Learner

SHORT = {"tasks": 2, "steps": 3, "batch_size": 8, "rate": 0.05}
SEEN = []


def tiny():
    layers = nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 5)
    body = nn.Sequential(*layers)
    body.register_forward_pre_hook(lambda _, inputs: SEEN.append(len(inputs[0])))
    return body


@pytest.fixture
def cifar100(tmp_path, monkeypatch):
    """The folder, and the rows of its two files: a superclass, a class and the pixels."""
    monkeypatch.setattr(cifar, "IMAGES_PER_BATCH", 100)
    folder = tmp_path / "data" / "cifar-100-binary"
    folder.mkdir(parents=True)
    rows = np.random.default_rng(0).integers(0, 256, (600, 3074), np.uint8)
    rows[:, 1] = np.arange(600) % 100
    rows[:, 0] = rows[:, 1] // 5
    (folder / "train.bin").write_bytes(rows[:500].tobytes())
    (folder / "test.bin").write_bytes(rows[500:].tobytes())
    return folder, rows


def test_cifar100_is_read_with_its_fine_labels_and_downloaded_once(cifar100, serve, monkeypatch):
    folder, rows = cifar100
    archive = folder.parent / "cifar-100-binary.tar.gz"
    with tarfile.open(archive, "w:gz", compresslevel=1) as tar:
        tar.add(folder, folder.name)
    url, requests = serve(folder.parent)
    monkeypatch.setattr(cifar, "URL", url)
    monkeypatch.setattr(cifar, "SHA256_100", hashlib.sha256(archive.read_bytes()).hexdigest())
    for place in (folder, None, None):
        data = cifar.load_cifar100(place)
        assert np.array_equal(data.train_labels, rows[:500, 1])
        assert np.array_equal(data.test_inputs.reshape(100, -1), rows[500:, 2:])
    assert requests == [f"/{archive.name}"]
    (folder / "test.bin").write_bytes(rows[501:].tobytes())
    with pytest.raises(UnreadableError, match=r"test\.bin is damaged"):
        cifar.load_cifar100(folder)


def test_a_later_process_reuses_the_features_and_mends_a_damaged_cache(
    cifar100, tmp_path, monkeypatch
):
    settings = resolve("incremental-cifar100", "l2", backbone=tiny, freeze_backbone=True, **SHORT)

    def in_a_new_process():
        monkeypatch.setattr(features, "_KEPT", {})
        SEEN.clear()
        return run(settings, data_dir=cifar100[0])["accuracy"], sum(SEEN) - 2  # two try it out

    accuracy, seen = in_a_new_process()
    assert (seen, in_a_new_process()) == (600, (accuracy, 0))
    next(tmp_path.glob("cache/**/test-0.safetensors")).write_bytes(b"cut")
    assert in_a_new_process() == (accuracy, 100)


def test_under_lora_a_penalty_holds_the_merged_weights(cifar_dir, monkeypatch):
    pytest.importorskip("peft")
    seen, end_task = [], Learner.end_task

    def merged(learner, experience):
        (method,) = learner.methods
        weights = [each.detach().flatten() for each in method.model.head.parameters()]
        for layer in (method.model.backbone.body[0], method.model.backbone.body[4]):
            up, down = (each.default.weight.flatten(1) for each in (layer.lora_B, layer.lora_A))
            weights.append((layer.base_layer.weight.flatten(1) + up @ down).detach().flatten())
        seen.append((torch.cat(weights), learner.penalty().item(), method.model.backbone.body))
        end_task(learner, experience)

    monkeypatch.setattr(Learner, "end_task", merged)
    settings = resolve("incremental-cifar10", "l2", backbone=tiny, lora_rank=2, strength=4, **SHORT)
    run(settings, data_dir=cifar_dir)
    (anchor, _, _), (weights, penalty, body) = seen
    assert penalty == pytest.approx(4 / 2 * (weights - anchor).square().sum().item(), rel=1e-4)
    assert body[4].lora_B.default.weight.any()
    assert not body[1].running_mean.any()
    assert not body[4].base_layer.weight.requires_grad


@pytest.mark.parametrize("method", ["lwf+ewc-exact", "kronecker-rotated", "nearest-mean"])
def test_other_methods_run_under_lora(cifar_dir, method):
    pytest.importorskip("peft")
    settings = resolve("incremental-cifar10", method, backbone=tiny, lora_rank=2, **SHORT)
    assert run(settings, data_dir=cifar_dir)["status"] == "finished"


@pytest.mark.parametrize("method", ["si", "hf-momentum", "kronecker-preconditioned"])
def test_what_cannot_hold_merged_weights_is_refused_at_once(method):
    with pytest.raises(BadValueError, match="lora_rank"):
        resolve("incremental-cifar10", method, backbone=tiny, lora_rank=2)


def test_a_whole_backbone_trains_at_a_lower_learning_rate():
    choices = [{}, {"lora_rank": 2}, {"freeze_backbone": True}]
    rates = [resolve("incremental-cifar10", "none", backbone=tiny, **each).rate for each in choices]
    assert rates == [1e-4, 1e-3, 1e-3]
