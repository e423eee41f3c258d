"""TRL's trainers under a limit, on tiny models."""

import itertools

import datasets
import pytest
import torch
import trl
from peft import LoraConfig

import limpet
from limpet.integrations.transformers import PenaltyTrainer
from limpet.integrations.trl import DPOTrainer, GRPOTrainer, SFTTrainer
from tests.drift.test_drift import divergences
from tests.helpers import assert_same
from tests.integrations import tiny_language as tiny
from tests.integrations.test_max_drift import LIMIT, drift_on, texts
from tests.integrations.test_quantised import quantised

CHAT = [{"role": "user", "content": "a b"}, {"role": "assistant", "content": "c a b c"}]
ROWS = {
    "text": {"text": "a b c a b c "},
    "body": {"body": "a b c a b c "},
    "chat": {"messages": CHAT},
    "completion": {"prompt": "a b ", "completion": "c a b c "},
    "tokens": {"input_ids": [4, 5, 6, 4, 5, 6, 1], "completion_mask": [0, 0, 1, 1, 1, 1, 1]},
}
LORA = {"r": 2, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}


def settings(kind, folder, **changes):
    usual = {"max_steps": 8, "learning_rate": 0.02, "disable_tqdm": True, "save_strategy": "no"}
    return kind(str(folder), use_cpu=True, bf16=False, **usual | changes)


def sft(folder, model, form, changes=(), kind=SFTTrainer, **options):
    args = settings(trl.SFTConfig, folder, max_length=24, **dict(changes))
    data = datasets.Dataset.from_list([ROWS[form]] * 24)
    tokenizer = tiny.tokenizer(chat=form == "chat")
    return kind(model, args, train_dataset=data, processing_class=tokenizer, **options)


@pytest.mark.parametrize(("form", "changes"), [("chat", {}), ("text", {"packing": True})])
def test_changing_the_import_is_enough(tmp_path, form, changes):
    witness = tiny.Witness(tiny.model(context=24), tiny.tokenizer())
    changes = changes | {"logging_steps": 1}
    trainer = sft(tmp_path, tiny.model(context=24), form, changes, peft_config=LoraConfig(**LORA))
    trainer.train()
    first, *_, last, _ = trainer.state.log_history
    assert last["loss"] < first["loss"] - 0.1
    assert LIMIT / 2 < last["drift"] == trainer.drift() <= LIMIT
    assert witness(trainer.model.eval()) < 1.3 * LIMIT


def test_a_four_bit_base_keeps_the_limit_in_a_trainer_that_is_mixed_by_hand(tmp_path):
    class Limited(PenaltyTrainer, trl.SFTTrainer):
        pass

    tiny.model(width=64).save_pretrained(tmp_path)
    start, model = (quantised(tmp_path, "nf4") for _ in range(2))
    options = {"peft_config": LoraConfig(**LORA), "max_drift": LIMIT}
    trainer = sft(tmp_path, model, "text", kind=Limited, **options)
    trainer.consolidate([{"input_ids": row} for row in texts(128).tolist()])
    trainer.train()
    assert LIMIT / 3 < drift_on(texts(256, 2), start, trainer.model) < 1.3 * LIMIT


@pytest.mark.parametrize("given", [False, True], ids=["training data", "raw rows"])
@pytest.mark.parametrize(
    ("form", "changes", "prompt"),
    [
        ("text", {}, 0),
        ("body", {"dataset_text_field": "body", "packing": True}, 0),
        ("chat", {}, 0),
        ("completion", {"packing": True}, 2),
        ("completion", {"completion_only_loss": False}, 0),
        ("tokens", {"completion_only_loss": True}, 2),
        ("tokens", {"completion_only_loss": False}, 0),
    ],
)
def test_sft_consolidates_what_its_loss_counts(tmp_path, form, changes, prompt, given):
    model, fisher = tiny.model(context=24), limpet.DiagonalFisher("empirical")
    chat = [0, 2, 4, 5, 1, 0, 3, 6, 4, 5, 6, 1]
    ids = torch.tensor([chat if form == "chat" else ROWS["tokens"]["input_ids"]])
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < prompt, -100)
    (-model(ids, labels=labels).loss * (labels[:, 1:] >= 0).sum()).backward()
    expected = {name: parameter.grad.square() for name, parameter in model.named_parameters()}
    trainer = sft(tmp_path, model, form, changes, penalty=limpet.Penalty(model, fisher, strength=1))
    trainer.consolidate([ROWS[form]] * 3 if given else None)
    assert trainer.limit is None
    assert_same(trainer.penalty.importance(), expected, 1e-3)


def test_a_column_that_the_first_row_lacks_reaches_the_template(tmp_path):
    trainer = sft(tmp_path, tiny.model(context=24), "chat")
    trainer.processing_class.chat_template = "{% if tools %}h h {% endif %}" + tiny.TEMPLATE
    chats = [{"messages": [CHAT[0], CHAT[1] | {"content": word}]} for word in "abcdefg"]
    tools = [{"type": "function", "function": {"name": "f", "description": "calls"}}]
    trainer.consolidate(chats[:4] + [chat | {"tools": tools} for chat in chats[4:]])
    kept = trainer.limit.budgets["old"]
    seen = [
        row for b in kept.drift.batches + kept.teacher.batches for row in b["input_ids"].tolist()
    ]
    assert {row[9] for row in seen if row[:2] == [11, 11]} == {8, 9, 10}


@pytest.mark.parametrize("given", [False, True], ids=["training data", "raw rows"])
def test_dpo_keeps_the_limit_on_the_answers_alone(tmp_path, given):
    prompts = [f"<s> {' '.join(words)}" for words in itertools.product("defg", repeat=3)]
    pairs = [{"prompt": prompt, "chosen": " a b", "rejected": " c c"} for prompt in prompts]
    trainer = DPOTrainer(
        model := tiny.model(r=2),
        args=settings(trl.DPOConfig, tmp_path),
        train_dataset=datasets.Dataset.from_list(pairs),
        processing_class=tiny.tokenizer(),
    )
    trainer.consolidate(pairs if given else None)
    trainer.train()
    whole = [
        f"{row['prompt']}{row[side]} <end>" for row in pairs for side in ("chosen", "rejected")
    ]
    ids = torch.tensor(tiny.tokenizer()(whole)["input_ids"])
    each = divergences(tiny.model()(ids).logits, model.eval()(ids).logits)
    assert LIMIT / 3 < trainer.drift() <= LIMIT
    assert trainer.drift() == pytest.approx(each[:, 3:-1].mean().item(), rel=0.2)
    assert trainer.report().kinds["old"].predictions % 3 == 0


def test_grpo_keeps_the_limit_on_answers_to_old_prompts(tmp_path):
    def reward(completions, **_):
        return [float(completion.count("a")) for completion in completions]

    old = [{"prompt": f"<s> {' '.join(words)}"} for words in itertools.product("defg", repeat=3)]
    trainer = GRPOTrainer(
        model := tiny.model(),
        reward,
        settings(trl.GRPOConfig, tmp_path, num_generations=4, max_completion_length=4),
        datasets.Dataset.from_list([{"prompt": "<s> a"}] * 8),
        processing_class=tiny.tokenizer(),
        keep={"documents": None, "asked": old},
    )
    trainer.train()
    start, ids = (
        tiny.model(),
        torch.tensor(tiny.tokenizer()([r["prompt"] for r in old])["input_ids"]),
    )
    for _ in range(6):
        ids = torch.cat([ids, start(ids).logits[:, -1].softmax(-1).multinomial(1)], 1)
    each = divergences(start(ids).logits, model.eval()(ids).logits)[:, 3:]
    assert LIMIT / 4 < each[(ids[:, 3:] == 1).cumsum(1) == 0].mean() < 1.5 * LIMIT


def test_a_base_model_that_is_given_a_template_keeps_its_plain_text(tmp_path):
    (source := tiny.tokenizer(chat=True)).add_special_tokens({"eos_token": "<stop>"})
    source.chat_template = tiny.TEMPLATE.replace("<end>", "<stop>")
    source.save_pretrained(tmp_path / "template")
    trainer = SFTTrainer(
        tiny.model(context=24),
        settings(trl.SFTConfig, tmp_path, chat_template_path=str(tmp_path / "template")),
        train_dataset=datasets.Dataset.from_list([ROWS["chat"]] * 8),
        processing_class=tiny.tokenizer(),
    )
    start = tiny.model(context=24)  # a deep copy would run TRL's patched `forward`
    start.resize_token_embeddings(trainer.model.config.vocab_size, mean_resizing=False)
    start.load_state_dict(trainer.model.state_dict())
    witness = tiny.Witness(start, tiny.tokenizer())
    trainer.train()
    assert 0 < witness(trainer.model.eval()) < 1.3 * LIMIT
