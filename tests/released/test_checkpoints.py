"""Training resumes from the release's checkpoints, and ends where it ended there."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.released import trainers
from tests.released.penalties import FILES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning")
FINAL_WEIGHTS = load_file(FILES / "final-weights.safetensors")


def test_transformers_resumes(tmp_path):
    shutil.copytree(FILES / "checkpoint-2", tmp_path / "checkpoint-2")
    trainer = trainers.transformers_trainer(tmp_path)
    trainer.train(resume_from_checkpoint=True)
    assert trainer.penalty.tasks == 2
    torch.testing.assert_close(trainers.weights(trainer.model), FINAL_WEIGHTS["transformers"])


def test_lightning_resumes():
    module = trainers.Module()
    penalty = trainers.lightning_penalty(module)
    trainers.fit(module, penalty, epochs=4, checkpoint=FILES / "lightning.ckpt")
    assert penalty.tasks == 2
    torch.testing.assert_close(trainers.weights(module), FINAL_WEIGHTS["lightning"])
