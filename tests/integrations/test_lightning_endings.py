"""Whatever ends a Lightning run, its model is within the limit and is not lost."""

import re
import signal
from datetime import timedelta

import pytest
import torch
from lightning.pytorch import callbacks as hooks

from limpet import errors
from tests.integrations import two_tasks as two
from tests.integrations.by_hand import weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning")


def hasty():
    """A few such steps end far over the limit, before the feedback can act."""
    return two.Module(rate=0.1)


def at_step(step, action):
    return hooks.LambdaCallback(
        on_train_batch_end=lambda trainer, module, *_: (
            trainer.global_step == step and action(trainer)
        )
    )


def saved_in(path, **options):
    return two.loaded(torch.load(path, weights_only=True)["state_dict"], **options)


ENDINGS = {
    "early stopping": lambda: hooks.EarlyStopping("loss", stopping_threshold=100),
    "time": lambda: hooks.Timer(timedelta(0), "epoch"),
    "stop between saves": lambda: at_step(3, lambda trainer: setattr(trainer, "should_stop", True)),
    "average": hooks.WeightAveraging,
    "moving average": lambda: hooks.EMAWeightAveraging(decay=0.5),
}


@pytest.mark.parametrize(
    ("ending", "saving"),
    [
        ("early stopping", {}),
        ("time", {}),
        ("stop between saves", {"every_n_train_steps": 2}),
        ("average", {}),
        ("moving average", {"every_n_train_steps": 2, "save_weights_only": True}),
    ],
)
def test_it_leaves_the_same_model_in_memory_and_on_disk(tmp_path, ending, saving):
    module, saver = hasty(), hooks.ModelCheckpoint(tmp_path, save_last=True, **saving)
    epochs = 1 if "average" in ending else 9
    callbacks = saver, two.callback(), ENDINGS[ending]()
    if ending == "time":  # which would stop before the first step
        callbacks[2].on_fit_start = lambda *_: None
    with pytest.warns(errors.PulledBackWarning):
        trainer = two.fit(tmp_path, *callbacks, module=module, validate=True, max_epochs=epochs)
    assert trainer.global_step in (3, 4)
    two.assert_near_the_limit(module.net)
    trainer.save_checkpoint(tmp_path / "afterwards.ckpt")
    files = list(tmp_path.glob("*.ckpt"))
    assert len(files) == 3
    for file in files:
        torch.testing.assert_close(weights(saved_in(file)), weights(module), rtol=0, atol=0)


def test_swa_leaves_batch_norms_statistics_as_they_were(tmp_path):
    start, net = (two.network(batch_norm=True) for _ in range(2))
    for each in (start, net):
        each[1].running_mean += 0.3
    swa = hooks.StochasticWeightAveraging(two.RATE, swa_epoch_start=2)
    two.fit(tmp_path, two.callback(), swa, module=two.Module(net), max_epochs=3)
    assert torch.equal(net[1].running_mean, start[1].running_mean)
    two.assert_near_the_limit(net, start)


@pytest.mark.parametrize("averages", [False, True])
def test_the_best_checkpoint_is_chosen_among_models_within_the_limit(tmp_path, averages):
    saver = hooks.ModelCheckpoint(tmp_path, monitor="loss", save_top_k=-1)
    callbacks = [two.callback(), saver] + averages * [hooks.WeightAveraging()]
    with pytest.warns(errors.PulledBackWarning):
        two.fit(tmp_path, *callbacks, module=hasty(), validate=True)
    assert len(saver.best_k_models) == 2
    for path, score in saver.best_k_models.items():
        two.assert_near_the_limit(net := saved_in(path))
        loss = torch.nn.functional.cross_entropy(net(two.NEW), two.LABELS)
        assert score.item() == pytest.approx(loss.item(), rel=1e-4)


def test_weights_that_the_module_changes_at_the_end_are_measured(tmp_path):
    module = two.Module()
    module.on_fit_end = lambda: module.net[-1].bias.data[0].add_(1)
    with pytest.warns(errors.PulledBackWarning):
        trainer = two.fit(tmp_path, two.callback(), module=module)
    two.assert_near_the_limit(module.net)
    two.assert_near_the_limit(saved_in(trainer.checkpoint_callback.best_model_path))


def test_an_interrupted_run_is_brought_within_the_limit_and_saved(tmp_path, caplog, monkeypatch):
    def interrupt(trainer):
        raise KeyboardInterrupt

    monkeypatch.setattr(signal, "signal", lambda *_: None)  # Lightning would ignore SIGINT for good
    module = hasty()
    with pytest.warns(errors.PulledBackWarning), pytest.raises(SystemExit):
        two.fit(tmp_path, two.callback(), at_step(3, interrupt), module=module)
    two.assert_near_the_limit(module.net)
    two.assert_near_the_limit(saved_in(re.search(r"are saved in (.*)\.", caplog.text)[1]))


def test_a_limit_out_of_reach_does_not_cost_the_trained_weights(tmp_path):
    module = two.Module()
    module.net[-1].requires_grad_(False)
    damage = at_step(8, lambda _: module.net[-1].bias.data[0].add_(50))
    with pytest.raises(errors.OverLimitError, match="are saved in") as raised:
        two.fit(tmp_path, damage, two.callback(), module=module, enable_checkpointing=False)
    saved = saved_in(re.search(r"are saved in (.*)\.", str(raised.value))[1])
    torch.testing.assert_close(weights(saved), weights(module), rtol=0, atol=0)
    assert not torch.equal(saved[0].weight, two.network()[0].weight)
