"""Whatever ends a run of `PenaltyTrainer`, its model is within the limit and is not lost."""

import re

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.trainer_utils import get_last_checkpoint

from limpet import errors
from tests.integrations import two_tasks as two
from tests.integrations.by_hand import weights

# Three such steps end far over the limit, before the feedback can act.
HASTY = {"learning_rate": 0.1, "max_steps": 30}


def at_step(step, event, action):
    def hook(self, args, state, control, **kwargs):
        if state.global_step >= step:
            action(control)

    return type("Hook", (transformers.TrainerCallback,), {event: hook})()


def stop(control):
    control.should_training_stop = True


def saved_in(folder):
    return two.loaded(load_file(f"{folder}/model.safetensors"))


@pytest.mark.parametrize(
    ("event", "settings"),
    [
        ("on_step_end", {"save_strategy": "steps", "save_steps": 2}),
        ("on_step_end", {"save_strategy": "steps", "save_steps": 3, "save_only_model": True}),
        ("on_save", {"save_strategy": "steps", "save_steps": 3, "save_total_limit": 1}),
        ("on_epoch_end", {"save_strategy": "steps", "save_steps": 4}),
        ("on_evaluate", {"save_strategy": "epoch", "eval_strategy": "epoch"}),
    ],
)
def test_an_early_stop_leaves_the_same_model_in_memory_and_on_disk(tmp_path, event, settings):
    trainer = two.trainer(tmp_path, callbacks=[at_step(3, event, stop)], **HASTY | settings)
    with pytest.warns(errors.PulledBackWarning):
        result = trainer.train()
    assert result.global_step in (3, 4)
    assert result.metrics["drift"] == trainer.drift() <= two.LIMIT
    two.assert_near_the_limit(trainer.model.net)
    saved = saved_in(get_last_checkpoint(tmp_path))
    torch.testing.assert_close(weights(saved), weights(trainer.model), rtol=0, atol=0)


@pytest.mark.parametrize("loads", [False, True])
def test_the_best_checkpoint_is_chosen_among_models_within_the_limit(tmp_path, loads):
    best = {"metric_for_best_model": "loss", "load_best_model_at_end": loads, "save_steps": 2}
    best |= {"save_strategy": "steps" if loads else "best", "eval_strategy": "steps"}
    trainer = two.trainer(tmp_path, **HASTY | best | {"max_steps": 6, "eval_steps": 2})
    with pytest.warns(errors.PulledBackWarning):
        trainer.train()
    net = saved_in(trainer.state.best_model_checkpoint)
    two.assert_near_the_limit(net)
    two.assert_near_the_limit(trainer.model.net)
    loss = torch.nn.functional.cross_entropy(net(two.NEW), two.LABELS).item()
    assert trainer.state.best_metric == pytest.approx(loss, rel=1e-4)


def test_weights_that_a_callback_changes_at_the_end_are_measured(tmp_path):
    net = two.network()
    late = at_step(0, "on_train_end", lambda _: net[-1].bias.data[0].add_(1))
    with pytest.warns(errors.PulledBackWarning):
        two.trainer(tmp_path, net, callbacks=[late]).train()
    two.assert_near_the_limit(net)


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_an_interrupted_run_is_brought_within_the_limit_and_saved(tmp_path, caplog, error):
    def interrupt(control):
        raise error

    trainer = two.trainer(tmp_path, callbacks=[at_step(3, "on_step_begin", interrupt)], **HASTY)
    with pytest.warns(errors.PulledBackWarning), pytest.raises(error):
        trainer.train()
    two.assert_near_the_limit(trainer.model.net)
    two.assert_near_the_limit(saved_in(re.search(r"are saved in (.*)\.", caplog.text)[1]))


def test_a_limit_out_of_reach_does_not_cost_the_trained_weights(tmp_path):
    net = two.network()
    net[-1].requires_grad_(False)
    damage = at_step(8, "on_optimizer_step", lambda _: net[-1].bias.data[0].add_(50))
    trainer = two.trainer(tmp_path, net, callbacks=[damage], max_steps=9)
    with pytest.raises(errors.OverLimitError, match="are saved in") as raised:
        trainer.train()
    saved = saved_in(re.search(r"are saved in (.*)\.", str(raised.value))[1])
    torch.testing.assert_close(weights(saved), weights(net), rtol=0, atol=0)
    assert not torch.equal(saved[0].weight, two.network()[0].weight)
