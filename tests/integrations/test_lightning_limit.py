"""`max_drift` in the Lightning callback, and its rate finder."""

import copy

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from torch import nn

from limpet import errors
from limpet.integrations import guard
from limpet.integrations.lightning import PenaltyCallback
from tests.drift.test_drift import divergences
from tests.helpers import data
from tests.integrations import by_hand
from tests.integrations import tiny_language as tiny
from tests.integrations.by_hand import weights
from tests.integrations.test_lightning import Module, loader, trainer_with

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

LIMIT = 0.01


class Classifier(Module):
    def forward(self, x):
        return self.net(x)


def fitted(*callbacks, checkpoint=None, old=True, **changes):
    torch.manual_seed(0)
    module = Classifier(nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 3)))
    callback, start = PenaltyCallback(max_drift=LIMIT), copy.deepcopy(module).eval()
    trainer = trainer_with(callback, *callbacks, max_epochs=4, **changes)
    old_batches, (x, y) = torch.randn(400, 4).split(20), data(10, dtype=torch.float32)
    if old:
        callback.consolidate(trainer, iter(old_batches))
    trainer.fit(module, loader(x + 1, y), ckpt_path=checkpoint)
    return start, module, callback, trainer


def test_a_classifier_keeps_the_limit_saves_that_model_and_resumes_exactly(tmp_path):
    saving = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    start, module, callback, trainer = fitted(saving, enable_checkpointing=True)
    fresh = torch.randn(2000, 4)
    assert module.net[1].training
    assert LIMIT / 5 < divergences(start(fresh), module.eval()(fresh)).mean() < 1.3 * LIMIT
    assert trainer.callback_metrics["drift"] == pytest.approx(callback.drift())
    assert callback.drift() <= LIMIT
    assert trainer.callback_metrics["strength"] > 0
    saved = torch.load(tmp_path / "epoch=3.ckpt", weights_only=True)["state_dict"]
    torch.testing.assert_close(saved, module.state_dict(), rtol=0, atol=0)
    for old in (True, False):
        _, resumed, again, _ = fitted(checkpoint=tmp_path / "epoch=1.ckpt", old=old)
        torch.testing.assert_close(weights(resumed), weights(module), rtol=0, atol=0)
        assert again.budget.history == callback.budget.history


def test_without_old_data_or_a_tokenizer_it_does_not_start():
    with pytest.raises(errors.UnsupportedError, match="tokenizer="):
        fitted(old=False)


def test_a_language_model_writes_its_own_text(monkeypatch):
    class Writer(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.03)

    monkeypatch.setattr(guard, "_MEASURED_TEXTS", 16)
    module, tokenizer = Writer(), tiny.tokenizer()
    module.model = tiny.model(r=2)
    witness = tiny.Witness(module.model, tokenizer)
    callback = PenaltyCallback(max_drift=LIMIT, tokenizer=tokenizer)
    trainer_with(callback, max_epochs=1).fit(module, torch.utils.data.DataLoader(tiny.new_text(8)))
    assert LIMIT / 3 < witness(module.model) < 1.3 * LIMIT


def test_the_rate_finder_trains_with_the_penalty(tmp_path):
    def losses(strength):
        net, penalty, x, y = by_hand.new_task(strength=strength)
        module, trainer = (
            Module(net),
            trainer_with(PenaltyCallback(penalty), default_root_dir=tmp_path),
        )
        search = {"min_lr": 0.01, "max_lr": 0.1, "num_training": 4, "update_attr": False}
        found = Tuner(trainer).lr_find(module, loader(x, y), **search)
        assert "on_before_optimizer_step" not in vars(module)
        return found.results["loss"]

    assert losses(30.0) != losses(0.0)
