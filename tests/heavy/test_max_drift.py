"""`max_drift` with TRL's SFTTrainer, on a 4-bit base, and in two processes."""

import datasets
import pytest
import torch
import trl
from peft import LoraConfig, get_peft_model

import limpet
from limpet.integrations import guard
from limpet.integrations.transformers import PenaltyTrainer
from tests.heavy.test_quantised import quantised
from tests.helpers import assert_same
from tests.integrations import test_lightning_limit as lit
from tests.integrations import tiny_language as tiny
from tests.integrations.by_hand import weights
from tests.integrations.test_max_drift import LIMIT, writer
from tests.processes import in_two_processes

pytestmark = pytest.mark.filterwarnings("ignore::limpet.errors.PulledBackWarning")


class LimitedSFTTrainer(PenaltyTrainer, trl.SFTTrainer):
    pass


CHAT = [{"role": "user", "content": "a b"}, {"role": "assistant", "content": "c a b c"}]
ROWS = {
    "text": {"text": "a b c a b c "},
    "chat": {"messages": CHAT},
    "completion": {"prompt": "a b ", "completion": "c a b c "},
    "tokens": {"input_ids": [4, 5, 6, 4, 5, 6, 1], "completion_mask": [0, 0, 1, 1, 1, 1, 1]},
}


def sft(folder, model, form, settings=(), **options):
    defaults = {"max_steps": 8, "learning_rate": 0.03, "max_length": 24, "disable_tqdm": True}
    args = trl.SFTConfig(str(folder), use_cpu=True, bf16=False, **defaults | dict(settings))
    data = datasets.Dataset.from_list([ROWS[form]] * 24)
    tokenizer = tiny.tokenizer(chat=form == "chat")
    return LimitedSFTTrainer(model, args, train_dataset=data, processing_class=tokenizer, **options)


@pytest.mark.parametrize(
    ("form", "settings"),
    [
        ("text", {}),
        ("chat", {}),
        ("text", {"packing": True}),
        ("completion", {"gradient_accumulation_steps": 2}),
    ],
)
def test_sft_keeps_the_limit_with_an_adapter_that_it_adds_itself(tmp_path, form, settings):
    witness = tiny.Witness(tiny.model(context=24), tiny.tokenizer(chat=form == "chat"))
    lora = LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")
    model = tiny.model(context=24)
    settings = settings | {"logging_steps": 1}
    trainer = sft(tmp_path, model, form, settings, peft_config=lora, max_drift=LIMIT)
    trainer.train()
    logged = [entry for entry in trainer.state.log_history if "loss" in entry]
    assert logged[-1]["loss"] < logged[0]["loss"] - 0.1
    assert logged[-1]["drift"] == pytest.approx(trainer.drift())
    assert all("lora" not in name for name in trainer.penalty.shares())
    assert LIMIT / 3 < witness(trainer.model.eval()) < 1.3 * LIMIT


@pytest.mark.parametrize("given", [False, True], ids=["training data", "raw rows"])
@pytest.mark.parametrize(
    ("form", "settings", "prompt"),
    [
        ("text", {}, 0),
        ("text", {"packing": True}, 0),
        ("completion", {}, 2),
        ("completion", {"packing": True}, 2),
        ("tokens", {"completion_only_loss": True}, 2),
        ("tokens", {"completion_only_loss": False}, 0),
    ],
)
def test_it_consolidates_what_the_trainers_loss_counts(tmp_path, form, settings, prompt, given):
    model, fisher = tiny.model(context=24), limpet.DiagonalFisher("empirical")
    ids = torch.tensor([ROWS["tokens"]["input_ids"]])
    labels = ids.masked_fill(torch.arange(7) < prompt, -100)
    (-model(ids, labels=labels).loss * (labels[:, 1:] >= 0).sum()).backward()
    expected = {name: parameter.grad.square() for name, parameter in model.named_parameters()}
    trainer = sft(
        tmp_path, model, form, settings, penalty=limpet.Penalty(model, fisher, strength=1)
    )
    trainer.consolidate([ROWS[form]] * 3 if given else None)
    assert_same(trainer.penalty.importance(), expected, 1e-3)


@pytest.mark.parametrize("variant", ["4-bit", "DoRA", "bfloat16 autocast"])
def test_other_ways_to_train_keep_the_limit(tmp_path, variant):
    if variant == "4-bit":
        tiny.model(width=64).save_pretrained(tmp_path)
        model = get_peft_model(quantised(tmp_path, "nf4"), LoraConfig(target_modules="all-linear"))
    else:
        model = tiny.model(r=2, use_dora=variant == "DoRA")
    witness = tiny.Witness(model, tiny.tokenizer())
    trainer = writer(tmp_path, model, bf16=variant == "bfloat16 autocast")
    trainer.train()
    assert trainer.drift() <= LIMIT
    assert LIMIT / 3 < witness(model.eval()) < 1.3 * LIMIT


def train_in_a_group(rank):
    torch.manual_seed(0)
    model, x = torch.nn.Linear(4, 3), torch.arange(36.0).view(9, 4).sin()
    drift = limpet.Drift(model, [x[:7], x[7:]][rank:][:1], group=torch.distributed.group.WORLD)
    whole = limpet.Drift(model, [x])
    torch.nn.init.ones_(model.weight[0])
    assert drift() == pytest.approx(whole())

    guard._HELD_OUT_TEXTS = 256  # these texts are short
    settings = {"ddp_backend": "gloo", "save_strategy": "steps", "save_steps": 5}
    unbroken = writer(".", tiny.model(r=2), **settings)
    witness = tiny.Witness(unbroken.model, tiny.tokenizer())
    unbroken.train()
    assert LIMIT / 3 < (found := witness(unbroken.model.eval())) < 1.3 * LIMIT, found
    torch.distributed.barrier()
    resumed = writer("resumed", tiny.model(r=2), **settings)
    resumed.train("checkpoint-5")
    torch.testing.assert_close(weights(resumed.model), weights(unbroken.model))

    _, module, callback, _ = lit.fitted(strategy="ddp", devices=2, max_steps=6)
    assert 0 < callback.drift() <= lit.LIMIT
    return (
        weights(unbroken.model),
        weights(module),
        [tuple(each) for each in unbroken.budget.history],
    )


def test_two_processes_agree(tmp_path):
    first, second = in_two_processes(train_in_a_group, tmp_path)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
