import itertools

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import limpet
from limpet.integrations.lightning import PenaltyCallback
from tests import reference
from tests.helpers import assert_same, batches, mlp
from tests.integrations import by_hand
from tests.integrations.by_hand import weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning")


class Module(lightning.LightningModule):
    def __init__(self, net, **optimizer_options):
        super().__init__()
        self.net = net
        self.optimizer_options = optimizer_options

    def training_step(self, batch, index):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def test_step(self, batch, index):
        self.log("test_loss", self.training_step(batch, index))

    def configure_optimizers(self):
        return by_hand.optimizer_of(self, **self.optimizer_options)


class History(Logger):
    name, version = "history", 0

    def __init__(self):
        self.penalties = []

    def log_hyperparams(self, *args, **kwargs):
        pass

    def log_metrics(self, metrics, step=None):
        self.penalties += [metrics["penalty"]] if "penalty" in metrics else []


class ScalingAlone(MixedPrecision):
    """Loss scaling without float16's rounding."""

    def __init__(self):
        super().__init__("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024))

    def autocast_context_manager(self):
        return torch.autocast("cpu", enabled=False)


def trainer_with(*callbacks, **changes):
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 2,
        "accumulate_grad_batches": 2,
        "gradient_clip_val": by_hand.CLIP,
        "log_every_n_steps": 1,
        "logger": History(),
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return lightning.Trainer(callbacks=list(callbacks), **defaults | changes)


def loader(x, y):
    return DataLoader(TensorDataset(x, y), batch_size=2)


def test_strength_zero_equals_plain_training():
    (ours, penalty, x, y), (plain, *_) = by_hand.new_task(strength=0.0), by_hand.new_task()
    trainer_with(PenaltyCallback(penalty)).fit(Module(ours), loader(x, y))
    trainer_with().fit(Module(plain), loader(x, y))
    torch.testing.assert_close(weights(ours), weights(plain), rtol=0, atol=0)


@pytest.mark.parametrize(("scaled", "fused"), [(False, False), (True, False), (True, True)])
def test_it_equals_a_hand_written_loop_and_logs_the_penalty(scaled, fused):
    net, penalty, x, y = by_hand.new_task()
    clip = None if fused else by_hand.CLIP  # Lightning cannot clip for a fused optimizer
    plugins = [ScalingAlone()] if scaled else None
    trainer = trainer_with(PenaltyCallback(penalty), plugins=plugins, gradient_clip_val=clip)
    trainer.fit(Module(net, fused=fused), loader(x, y))

    expected, penalty, *_ = by_hand.new_task()
    # Lightning divides the loss of a short last group as that of a full one.
    groups = [(*batch, len(batch[0]) / 4) for batch in batches(4, x, y)] * 2
    _, values = by_hand.train(expected, penalty, groups, clip or float("inf"))
    torch.testing.assert_close(weights(net), weights(expected))
    assert trainer.logger.penalties == pytest.approx(values, rel=1e-4)
    (scores,) = trainer.test(trainer.lightning_module, loader(x, y), verbose=False)
    assert scores == {"test_loss": pytest.approx(F.cross_entropy(net(x), y).item())}


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    unbroken, penalty, x, y = by_hand.new_task()
    saving = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    callback, checkpoint = PenaltyCallback(penalty), tmp_path / "epoch=0.ckpt"
    trainer = trainer_with(callback, saving, enable_checkpointing=True)
    trainer.fit(Module(unbroken), loader(x, y))

    resumed = mlp(dtype=torch.float32)
    fresh = PenaltyCallback(limpet.Penalty(resumed, limpet.DiagonalFisher(), strength=3.0))
    trainer_with(fresh).fit(Module(resumed), loader(x, y), ckpt_path=checkpoint, weights_only=True)
    torch.testing.assert_close(weights(resumed), weights(unbroken), rtol=0, atol=0)

    callback.consolidate(trainer, loader(x, y))
    trainer.test(Module(unbroken), loader(x, y), ckpt_path=checkpoint, verbose=False)
    with pytest.raises(ValueError, match="would drop"):
        trainer_with(callback).fit(Module(unbroken), loader(x, y), ckpt_path=checkpoint)
    assert penalty.tasks == 2


def test_it_consolidates_through_the_modules_hooks_and_optimizer():
    class Doubling(Module):
        def on_after_batch_transfer(self, batch, index):
            return 2 * batch[0], batch[1]

    net, _, x, y = by_hand.new_task()
    fisher, momentum = (
        PenaltyCallback(limpet.Penalty(net, estimator, strength=1.0))
        for estimator in (limpet.DiagonalFisher(), limpet.HessianFree())
    )
    trainer = trainer_with(fisher)
    trainer.fit(Doubling(net), loader(x, y))
    fisher.consolidate(trainer, loader(x, y))
    assert_same(fisher.penalty.importance(), reference.fisher(net, 2 * x, y), 1e-4)
    momentum.consolidate(trainer, loader(x, y))
    assert momentum.penalty.tasks == 1


def test_old_batches_reach_the_device_one_at_a_time(monkeypatch):
    net, penalty, x, y = by_hand.new_task()
    trainer = trainer_with(callback := PenaltyCallback(penalty))
    trainer.fit(Module(net), loader(x, y))
    events = []
    monkeypatch.setattr(trainer.strategy, "batch_to_device", lambda b, _: events.append("m") or b)
    net.register_forward_hook(lambda *_: events.append("run"))
    callback.consolidate(trainer, loader(x, y))
    assert events.count("m") > 1
    assert ("m", "m") not in itertools.pairwise(events)


def test_a_skipped_batch_takes_no_step():
    class Skipping(Module):
        def training_step(self, batch, index):
            return None

    (net, penalty, x, y), (before, *_) = by_hand.new_task(), by_hand.new_task()
    trainer_with(PenaltyCallback(penalty)).fit(Skipping(net), loader(x, y))
    torch.testing.assert_close(weights(net), weights(before), rtol=0, atol=0)


def test_what_it_cannot_serve_is_refused():
    net, penalty, x, y = by_hand.new_task()
    with pytest.raises(ValueError, match="another model"):
        trainer_with(PenaltyCallback(penalty)).fit(Module(mlp()), loader(x, y))
    manual = Module(net)
    manual.automatic_optimization = False
    trainer = trainer_with(PenaltyCallback(penalty), accumulate_grad_batches=1, gradient_clip_val=0)
    with pytest.raises(ValueError, match="manual optimisation"):
        trainer.fit(manual, loader(x, y))


def train_and_consolidate(rank):
    net, penalty, x, y = by_hand.new_task()
    callback = PenaltyCallback(penalty)
    options = {"accumulate_grad_batches": 1, "max_epochs": 1, "use_distributed_sampler": False}
    trainer = trainer_with(callback, devices=2, strategy="ddp", **options)
    trainer.fit(Module(net), loader(x[rank:8:2], y[rank:8:2]))
    callback.consolidate(trainer, loader(x[rank:7:2], y[rank:7:2]))
    return weights(net), penalty.importance()


def test_a_penalty_whose_batches_skipped_a_hook_is_not_trained_with():
    class Scaling(Module):
        def on_after_batch_transfer(self, batch, index):
            return batch[0] / 9, batch[1]

        def validation_step(self, batch, index):
            pass

    module, x, y = Scaling(mlp(dtype=torch.float32)), torch.randn(6, 4), torch.randint(3, (6,))
    early, late = (
        PenaltyCallback(limpet.Penalty(module.net, limpet.DiagonalFisher(), strength=1.0))
        for _ in range(2)
    )
    trainer = trainer_with()
    with pytest.warns(UserWarning, match="has not run yet"):
        early.consolidate(trainer, loader(x, y))
    with pytest.raises(limpet.errors.UnsupportedError, match="skipped `on_after_batch_transfer`"):
        trainer_with(early).fit(module, loader(x, y))
    trainer_with(early, max_epochs=1).fit(Module(module.net), loader(x, y))
    trainer.validate(module, loader(x, y), verbose=False)
    late.consolidate(trainer, loader(x, y))
    assert_same(late.penalty.importance(), reference.fisher(module.net, x / 9, y), 1e-4)


def test_lr_find_trains_with_the_penalty(tmp_path):
    def losses(strength):
        net, penalty, x, y = by_hand.new_task(strength=strength)
        module = Module(net)
        trainer = trainer_with(PenaltyCallback(penalty), default_root_dir=tmp_path)
        search = {"min_lr": 0.01, "max_lr": 0.1, "num_training": 4, "update_attr": False}
        found = Tuner(trainer).lr_find(module, loader(x, y), **search)
        assert "on_before_optimizer_step" not in vars(module)
        return found.results["loss"]

    assert losses(30.0) != losses(0.0)
