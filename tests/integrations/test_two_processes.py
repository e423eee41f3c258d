"""The trainers under DistributedDataParallel, in one launch."""

from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model

from limpet.integrations.lightning import PenaltyCallback
from tests.helpers import assert_same, batches
from tests.integrations import by_hand, test_lightning, test_transformers
from tests.integrations import test_lightning_endings as lightning_endings
from tests.integrations import test_transformers_endings as endings
from tests.integrations import tiny_language as tiny
from tests.integrations import two_tasks as two
from tests.integrations.by_hand import weights
from tests.integrations.test_max_drift import LIMIT, drift_on, texts, writer
from tests.integrations.test_trl import sft
from tests.processes import in_processes


def unseeded_adapter(rank):
    base = tiny.model()
    torch.manual_seed(rank)
    model = get_peft_model(base, LoraConfig(r=2, target_modules="all-linear"))
    saving = {"save_strategy": "steps", "save_steps": 4}
    writer("adapter", model, ddp_backend="gloo", max_steps=6, **saving).train()
    torch.distributed.barrier()
    resumed = writer("resumed", tiny.model(r=2), ddp_backend="gloo", max_steps=6)
    resumed.train("adapter/checkpoint-4")
    torch.testing.assert_close(weights(resumed.model), weights(model))
    return weights(model), tiny.Witness(tiny.model(), tiny.tokenizer())(model.eval()) / LIMIT


def sft_with_old_strings(rank):
    trainer = sft("sft", model := tiny.model(), "text", {"ddp_backend": "gloo", "max_steps": 4})
    trainer.consolidate([{"text": text} for text in tiny.tokenizer().batch_decode(texts(128))])
    trainer.train()
    return weights(model), drift_on(texts(256, 2), tiny.model(), model) / LIMIT


def unseeded_module(rank):
    module, callback = two.Module(two.network(rank)), PenaltyCallback(keep=two.OLD.split(16))
    two.fit(Path("lightning"), callback, module=module, devices=2, strategy="ddp", max_epochs=4)
    return weights(module), two.drift(module.net) / 0.05


def fail(_):
    raise ZeroDivisionError


def failed_trainer(rank):
    failing = [endings.at_step(3, "on_step_begin", fail)]
    trainer = two.trainer("failed", callbacks=failing, ddp_backend="gloo")
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    torch.distributed.barrier()
    return weights(endings.saved_in("failed/_interrupted-3")), weights(trainer.model.net)


def failed_module(rank):
    module, failing = two.Module(), lightning_endings.at_step(3, fail)
    with pytest.raises(ZeroDivisionError):
        two.fit(Path("stopped"), two.callback(), failing, module=module, devices=2, strategy="ddp")
    torch.distributed.barrier()
    (file,) = Path("stopped").rglob("interrupted-step=3.ckpt")
    return weights(lightning_endings.saved_in(file)), weights(module.net)


FAILURES = {case.__name__: case for case in (failed_trainer, failed_module)}
PENALTIES = {
    "transformers": test_transformers.train_and_consolidate,
    "lightning": test_lightning.train_and_consolidate,
}
LIMITS = {case.__name__: case for case in (unseeded_adapter, sft_with_old_strings, unseeded_module)}


def run_all(rank):
    return {name: case(rank) for name, case in (LIMITS | PENALTIES | FAILURES).items()}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return in_processes(2, run_all, tmp_path_factory.mktemp("trainers"), imports=[__name__])


@pytest.mark.parametrize("name", PENALTIES)
def test_a_penalty_gives_the_answer_of_one_process(results, name):
    wrapped = name == "transformers"
    model, penalty, x, y = by_hand.new_task(test_transformers.Classifier if wrapped else None)
    by_hand.train(model, penalty, [(*batch, 1) for batch in batches(4, x, y)[:2]])
    penalty.consolidate([{"x": x[:7]} if wrapped else x[:7]])
    for trained, importance in (each[name] for each in results):
        torch.testing.assert_close(trained, weights(model))
        assert_same(importance, penalty.importance(), 1e-4)


@pytest.mark.parametrize("name", LIMITS)
def test_the_replicas_stay_equal_and_keep_the_limit(results, name):
    (first, share_of_the_limit), (second, _) = (each[name] for each in results)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert 0.1 < share_of_the_limit < 1.4


@pytest.mark.parametrize("name", FAILURES)
def test_an_error_does_not_cost_the_trained_weights(results, name):
    saved, trained = results[1][name]
    torch.testing.assert_close(saved, trained)
    assert not torch.equal(trained[0], weights(two.network())[0])
