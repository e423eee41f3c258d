"""`max_drift` in Hugging Face's trainer."""

import copy
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel

import limpet
from limpet import errors
from limpet.integrations import guard
from limpet.integrations.transformers import BUDGET_FILE, PenaltyTrainer, own_text
from tests.drift.test_drift import divergences
from tests.helpers import data
from tests.integrations import tiny_language as tiny
from tests.integrations.by_hand import weights
from tests.integrations.test_transformers import Classifier, Stream, arguments, rows

pytestmark = pytest.mark.filterwarnings("ignore::limpet.errors.PulledBackWarning")

LIMIT = 0.05
SETTINGS = {"max_steps": 12, "learning_rate": 0.03, "gradient_accumulation_steps": 1}


@pytest.fixture(autouse=True)
def less_text(monkeypatch):
    monkeypatch.setattr(guard, "_MEASURED_TEXTS", 24)


def writer(folder, model, limit=LIMIT, kind=PenaltyTrainer, **changes):
    options = {"max_drift": limit} if kind is PenaltyTrainer else {}
    return kind(
        model,
        arguments(folder, **SETTINGS | changes),
        train_dataset=tiny.new_text(),
        processing_class=tiny.tokenizer(),
        **options,
    )


def classifier(folder, **changes):
    torch.manual_seed(0)
    new, old = (rows(*data(n, dtype=torch.float32)) for n in (10, 200))
    settings = SETTINGS | {"per_device_train_batch_size": 10, "learning_rate": 0.1} | changes
    args = arguments(folder, **settings)
    return PenaltyTrainer(Classifier(), args, None, new, new, max_drift=LIMIT), old


def test_one_argument_keeps_the_limit_saves_that_model_and_resumes_exactly(tmp_path, monkeypatch):
    model = tiny.model(r=2, lora_dropout=0.1)
    witness, new = tiny.Witness(model, tiny.tokenizer()), tiny.new_text()[0]["labels"][None]
    trainer = writer(tmp_path, model, save_strategy="steps", save_steps=5)
    result = trainer.train()
    model.eval()
    assert LIMIT / 3 < witness(model) < 1.3 * LIMIT
    assert result.metrics["drift"] == trainer.drift() <= LIMIT
    assert (
        model(input_ids=new, labels=new).loss < witness.start(input_ids=new, labels=new).loss - 0.3
    )
    assert all("lora" not in name for name in trainer.penalty.shares())
    logged = [entry for entry in trainer.state.log_history if "loss" in entry]
    assert (logged[-1]["drift"], logged[-1]["strength"]) == trainer.budget.history[-1][1:]

    saved = PeftModel.from_pretrained(tiny.model(), tmp_path / "checkpoint-12")
    torch.testing.assert_close(weights(saved), weights(model), rtol=0, atol=0)

    monkeypatch.delattr(guard.Guard, "protect")  # nothing is written or measured again
    resumed = writer(tmp_path, tiny.model(r=2, lora_dropout=0.1))
    resumed.train(str(tmp_path / "checkpoint-5"))
    torch.testing.assert_close(weights(resumed.model), weights(model), rtol=0, atol=0)
    assert resumed.budget.history == trainer.budget.history

    (tmp_path / "checkpoint-5" / BUDGET_FILE).write_bytes(b"cut off")
    with pytest.raises(errors.UnreadableError, match=BUDGET_FILE):
        resumed.train(str(tmp_path / "checkpoint-5"))


def test_a_loose_limit_equals_plain_training(tmp_path):
    ours = writer(tmp_path, tiny.model(), 100.0, max_steps=3)
    ours.train()
    plain = writer(tmp_path, tiny.model(), kind=transformers.Trainer, max_steps=3)
    plain.train()
    torch.testing.assert_close(weights(ours.model), weights(plain.model), rtol=0, atol=0)


def test_it_steers_the_callers_penalty_on_the_callers_own_text(tmp_path):
    model = tiny.model()
    penalty = limpet.Penalty(model, limpet.DiagonalFisher("sample"), strength=1e9)
    args = arguments(tmp_path, **SETTINGS | {"max_steps": 3})
    trainer = PenaltyTrainer(model, args, None, tiny.new_text(), penalty=penalty, max_drift=LIMIT)
    trainer.consolidate(own_text(model, tiny.tokenizer(), examples=16, prompts=["a b"]))
    trainer.train()
    assert (trainer.penalty, penalty.tasks, trainer.budget.teacher) == (penalty, 1, None)
    assert 0 < penalty.strength < 1e6
    assert 0 < trainer.drift() <= LIMIT


@pytest.mark.parametrize("ending", ["early", "best"])
def test_a_classifier_ends_within_the_limit_on_its_old_data(tmp_path, ending):
    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop = state.global_step == 3

    best = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    changes = best | {"load_best_model_at_end": True} if ending == "best" else {}
    trainer, old = classifier(tmp_path, **changes, learning_rate=0.3)
    start, fresh = copy.deepcopy(trainer.model.net), torch.randn(2000, 4)
    trainer.consolidate(Stream(old) if ending == "early" else old)
    trainer.add_callback(Stop)
    with pytest.warns(errors.PulledBackWarning):
        trainer.train()
    assert trainer.drift() <= LIMIT
    assert LIMIT / 2 < divergences(start(fresh), trainer.model.net(fresh)).mean() < 1.5 * LIMIT


def test_the_drift_is_measured_on_examples_that_nothing_else_sees(tmp_path):
    trainer, old = classifier(tmp_path)
    for task in (old[:100], old[100:]):
        trainer.consolidate(task)
    held_out, taught = (
        {float(x) for batch in drift.batches for x in batch["x"][:, 0]}
        for drift in (trainer.budget.drift, trainer.budget.teacher)
    )
    assert (len(held_out), len(taught), trainer.penalty.tasks) == (40, 160, 2)
    assert not held_out & taught


def test_mistakes_are_refused_before_any_training(tmp_path):
    for limit in (0, -0.1, float("nan"), "0.05", True):
        with pytest.raises(errors.ArgumentError, match="max_drift"):
            writer(tmp_path, None, limit)
    with pytest.raises(errors.BadTypeError, match="max_drift"):
        PenaltyTrainer(Classifier(), arguments(tmp_path))
    trainer, old = classifier(tmp_path)
    with pytest.raises(errors.UnsupportedError, match=r"trainer.consolidate\(old\)"):
        trainer.train()
    with pytest.raises(errors.BadValueError, match="two batches or more"):
        trainer.consolidate(old[:1])
    with pytest.raises(errors.BadValueError, match="no drift yet"):
        trainer.drift()
    assert (trainer.state.global_step, trainer.penalty.tasks) == (0, 0)
    trainer = PenaltyTrainer(tiny.model(), arguments(tmp_path), None, tiny.new_text(), max_drift=1)
    with pytest.raises(errors.BadTypeError, match="processing_class"):
        trainer.train()


def test_faulty_training_data_shows_before_any_writing(tmp_path):
    trainer = writer(tmp_path, tiny.model())
    trainer.train_dataset = None
    with pytest.raises(ValueError, match="train_dataset"):
        trainer.train()
    assert trainer.penalty.tasks == 0


def test_the_example_prints_the_gain_the_drift_and_the_layers(tmp_path, monkeypatch, capsys):
    tiny.model().save_pretrained(tmp_path)
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = None  # as GPT-2's
    tokenizer.save_pretrained(tmp_path)
    text, example = tmp_path / "new.txt", Path(__file__).parents[2] / "examples/language-model"
    options = f"--length 9 --steps 8 --rate 0.02 --rank 2 --out {tmp_path / 'tuned'}"
    monkeypatch.setattr(sys, "argv", ["example", str(tmp_path), str(text), *options.split()])
    text.write_text("a b c\r\n" * 60, encoding="utf-8-sig")
    runpy.run_path(example / "under_a_limit.py", run_name="__main__")
    printed = capsys.readouterr().out
    gain, drift = (float(re.search(rf"{name}: +(\S+)", printed)[1]) for name in ("Gain", "Drift"))
    assert gain > 0.1
    assert 0 < drift <= LIMIT
    assert len(re.findall(r"\d%  model\.layers\.0\.\w+\.\w+_proj\n", printed)) == 5
    assert (tmp_path / "tuned/adapter_model.safetensors").exists()

    text.write_bytes("café ".encode("latin-1") * 100)
    with pytest.raises(SystemExit, match="UTF-8"):
        runpy.run_path(example / "under_a_limit.py", run_name="__main__")
