import copy

import pytest
import torch
import transformers
from accelerate import AutocastKwargs
from torch import nn
from torch.nn import functional as F

import limpet
from limpet.integrations.transformers import PenaltyTrainer
from tests import reference
from tests.data.test_huggingface import gpt2, padded, unpadded_fisher
from tests.helpers import assert_same, batches, mlp, value
from tests.integrations import by_hand
from tests.integrations.by_hand import weights


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(dtype=torch.float32)

    def forward(self, x, labels=None):
        logits = self.net(x)
        return ({} if labels is None else {"loss": F.cross_entropy(logits, labels)}) | {
            "logits": logits
        }


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def rows(x, y):
    return [{"x": a, "labels": b, "note": "unused"} for a, b in zip(x, y, strict=True)]


def arguments(folder, kind=transformers.TrainingArguments, **changes):
    defaults = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,  # ten examples leave a short last group
        "num_train_epochs": 2,
        "train_sampling_strategy": "sequential",
        "lr_scheduler_type": "constant",
        "max_grad_norm": by_hand.CLIP,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    return kind(str(folder), **defaults | changes)


def trainer_for(folder, strength=by_hand.STRENGTH, kind=PenaltyTrainer, args=None, **changes):
    model, penalty, x, y = by_hand.new_task(Classifier, strength)
    return kind(
        model,
        args or arguments(folder, **changes),
        train_dataset=rows(x, y),
        eval_dataset=rows(x, y),
        optimizers=(by_hand.optimizer_of(model), None),
        **({} if kind is transformers.Trainer else {"penalty": penalty}),
    )


def hand_trained():
    model, penalty, x, y = by_hand.new_task(Classifier)
    losses, values = by_hand.train(model, penalty, [(*b, 1) for b in batches(4, x, y)] * 2)
    return model, losses, [*values[1:], value(penalty)]


def test_strength_zero_equals_plain_training(tmp_path):
    ours, plain = trainer_for(tmp_path, 0.0), trainer_for(tmp_path, kind=transformers.Trainer)
    ours.train()
    plain.train()
    torch.testing.assert_close(weights(ours.model), weights(plain.model), rtol=0, atol=0)


@pytest.mark.parametrize("scaled", [False, True])
def test_it_equals_a_hand_written_loop_and_logs_the_penalty_apart(tmp_path, scaled):
    trainer = trainer_for(tmp_path)
    if scaled:  # Accelerate makes one only on a GPU
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024)
        trainer.accelerator.native_amp = True
        trainer.accelerator.state._mixed_precision = "fp16"
        trainer.accelerator.autocast_handler = AutocastKwargs(enabled=False)
    try:
        trainer.train()
    finally:
        trainer.accelerator.state._mixed_precision = "no"
    model, losses, values = hand_trained()
    torch.testing.assert_close(weights(trainer.model), weights(model))
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    assert [entry["loss"] for entry in steps] == pytest.approx(losses, rel=1e-3)
    assert [entry["penalty"] for entry in steps] == pytest.approx(values, rel=1e-4)


def test_the_evaluation_loss_leaves_the_penalty_out(tmp_path):
    trainer = trainer_for(tmp_path, per_device_eval_batch_size=5)
    model, penalty, x, y = by_hand.new_task(Classifier)
    assert value(penalty) > 0.1
    assert trainer.evaluate()["eval_loss"] == pytest.approx(model(x, y)["loss"].item())


def test_it_mixes_into_another_trainer(tmp_path):
    class Mixed(PenaltyTrainer, transformers.Seq2SeqTrainer):
        pass

    args = arguments(tmp_path, transformers.Seq2SeqTrainingArguments)
    trainer = trainer_for(tmp_path, kind=Mixed, args=args)
    trainer.train()
    torch.testing.assert_close(weights(trainer.model), weights(hand_trained()[0]))


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    unbroken = trainer_for(tmp_path, save_strategy="steps", save_steps=2)
    unbroken.train()
    for checkpoint in (str(tmp_path / "checkpoint-2"), True):
        resumed = trainer_for(tmp_path)
        resumed.penalty = limpet.Penalty(resumed.model, limpet.DiagonalFisher(), strength=3.0)
        resumed.train(checkpoint)
        assert resumed.penalty.tasks == 1
        torch.testing.assert_close(weights(resumed.model), weights(unbroken.model), rtol=0, atol=0)

    unbroken.consolidate()
    with pytest.raises(ValueError, match="would drop some of the penalty's 2"):
        unbroken.train(resume_from_checkpoint=True)
    assert unbroken.penalty.tasks == 2
    (tmp_path / "checkpoint-6" / "penalty.safetensors").unlink()
    with pytest.warns(UserWarning, match="holds no penalty"):
        unbroken.train(resume_from_checkpoint=True)


@pytest.mark.parametrize("container", [list, Stream])
def test_it_consolidates_with_its_own_collator(tmp_path, container):
    model, batch = gpt2(), padded()
    texts = [
        {"input_ids": ids[mask.bool()], "source": "unused"}
        for ids, mask in zip(*batch.values(), strict=True)
    ]

    def collate(examples):
        ids = nn.utils.rnn.pad_sequence([e["input_ids"] for e in examples], batch_first=True)
        assert all(len(example) == 1 for example in examples)
        return {"input_ids": ids, "labels": ids.masked_fill(ids == 0, -100)}

    penalty = limpet.Penalty(model, limpet.DiagonalFisher(), strength=1.0)
    args = arguments(tmp_path, dataloader_drop_last=True)
    PenaltyTrainer(model, args, collate, penalty=penalty).consolidate(container(texts))
    expected = unpadded_fisher(model, batch, batch["input_ids"], "exact", causal=True)
    assert_same(penalty.importance(), expected)


def test_consolidating_after_mixed_precision_training_is_in_full_precision(tmp_path):
    trainer = trainer_for(tmp_path, bf16=True)
    trainer.train()
    fisher = trainer.penalty = limpet.Penalty(trainer.model, limpet.DiagonalFisher(), strength=1.0)
    wrapped = trainer.model.forward
    trainer.consolidate()
    assert trainer.model.forward is wrapped
    *_, x, y = by_hand.new_task(Classifier)
    expected = reference.fisher(trainer.model.net, x, y)
    assert_same(fisher.importance(), {f"net.{n}": v for n, v in expected.items()}, 1e-4)

    trainer.penalty = limpet.Penalty(trainer.model, limpet.HessianFree(), strength=1.0)
    trainer.consolidate()  # it finds the trainer's optimizer
    assert trainer.penalty.tasks == 1


def test_what_it_cannot_serve_is_refused(tmp_path):
    model, penalty, *_ = by_hand.new_task(Classifier)
    with pytest.raises(ValueError, match="another model"):
        PenaltyTrainer(copy.deepcopy(model), arguments(tmp_path), penalty=penalty)
    with pytest.raises(ValueError, match="model_init"):
        PenaltyTrainer(args=arguments(tmp_path), model_init=lambda: model, penalty=penalty)
    with pytest.raises(ValueError, match="during the backward pass"):
        PenaltyTrainer(model, arguments(tmp_path, optim="lomo"), penalty=penalty)
    with pytest.raises(TypeError, match=r"limpet\.Penalty"):
        PenaltyTrainer(model, arguments(tmp_path), penalty=100.0)
    with pytest.raises(ValueError, match="needs a data set"):
        PenaltyTrainer(model, arguments(tmp_path), penalty=penalty).consolidate()


def train_and_consolidate(rank):
    args = arguments(".", ddp_backend="gloo", gradient_accumulation_steps=1, max_steps=2)
    trainer = trainer_for(".", args=args)
    trainer.train()
    trainer.consolidate(trainer.train_dataset[:7])
    return weights(trainer.model), trainer.penalty.importance()


def test_a_collator_that_packs_does_not_merge_examples(tmp_path):
    model, batch = gpt2(), padded([4, 4, 4])
    ids = batch["input_ids"]
    penalty = limpet.Penalty(model, limpet.DiagonalFisher("empirical"), strength=1.0)
    packing = transformers.DataCollatorWithFlattening()
    trainer = PenaltyTrainer(model, arguments(tmp_path), data_collator=packing, penalty=penalty)
    trainer.consolidate([{"input_ids": row} for row in ids.tolist()])
    assert_same(penalty.importance(), unpadded_fisher(model, batch, ids, "empirical", causal=True))
