"""A run that the second release left halfway goes on from that step, under its original limit."""

import shutil

import pytest
import torch
import transformers

from tests.released.second import trainers
from tests.released.second.penalties import FILES, LIMIT, old_inputs
from tests.released.second.test_states import divergence
from tests.released.second.trainers import BOS, CONTEXT, EOS, HALF, STEPS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


class Steps(transformers.TrainerCallback):
    def __init__(self):
        self.taken = []

    def on_step_begin(self, args, state, control, **kwargs):
        self.taken.append(state.global_step)


@torch.no_grad()
def drift_on_sampled_text(original, tuned):
    tokens = torch.full((2000, 1), BOS)
    while tokens.shape[1] < CONTEXT - 1:
        following = original(input_ids=tokens).logits[:, -1].softmax(-1).multinomial(1)
        tokens = torch.cat([tokens, following], 1)
    each = divergence(original(input_ids=tokens).logits, tuned(input_ids=tokens).logits)
    return each[(tokens == EOS).cumsum(1) == 0].mean()


def drift_on_fresh_inputs(original, tuned):
    fresh = old_inputs(4000, 9)
    return divergence(original.net(fresh), tuned.net(fresh)).mean()


@pytest.mark.parametrize(
    ("run", "old"),
    [
        ("own-text", False),
        ("old-data", False),
        ("old-data", True),
        ("penalty", False),
        ("penalty", True),
    ],
)
def test_transformers_resumes(run, old, tmp_path):
    trainer = trainers.transformers_trainer(
        run, shutil.copytree(FILES / run, tmp_path / run), old=old
    )
    trainer.add_callback(steps := Steps())
    trainer.train(resume_from_checkpoint=True)
    assert steps.taken == list(range(HALF, STEPS))
    assert trainer.drift() <= LIMIT
    if run == "own-text":
        drift = drift_on_sampled_text(trainers.language_model(), trainer.model)
    else:
        drift = drift_on_fresh_inputs(trainers.Classifier(), trainer.model)
    assert LIMIT / 4 < drift < 1.3 * LIMIT


@pytest.mark.parametrize("old", [False, True])
def test_lightning_resumes(old):
    module, callback = trainers.fit(checkpoint=FILES / "lightning.ckpt", old=old)
    assert module.steps == list(range(HALF, STEPS))
    assert callback.drift() <= LIMIT
    assert LIMIT / 4 < drift_on_fresh_inputs(trainers.Module(), module) < 1.3 * LIMIT
