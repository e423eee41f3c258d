"""`max_drift` on a language model, under Transformers and Lightning."""

import itertools
import shutil
import warnings
from unittest import mock

import lightning
import pytest
import torch
import transformers
from peft import PeftModel

import limpet
from limpet import errors
from limpet.integrations import protection
from limpet.integrations.lightning import PenaltyCallback
from limpet.integrations.transformers import PenaltyTrainer, own_text
from tests.drift.test_drift import divergences
from tests.integrations import tiny_language as tiny
from tests.integrations import two_tasks as two
from tests.integrations.by_hand import weights
from tests.integrations.test_lightning import trainer_with
from tests.integrations.test_transformers import Stream, arguments

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning")

LIMIT = 0.05
SETTINGS = {"max_steps": 12, "learning_rate": 0.02, "gradient_accumulation_steps": 1}


def writer(folder, model, ours=None, **changes):
    """`ours` are limpet's arguments. If there are none, it is a plain Trainer."""
    ours = {"max_drift": LIMIT} if ours is None else ours
    return (PenaltyTrainer if ours else transformers.Trainer)(
        model,
        arguments(folder, **SETTINGS | changes),
        train_dataset=tiny.new_text(),
        processing_class=tiny.tokenizer(),
        **ours,
    )


class Writer(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], 0.02)


def fit(model, *callbacks, resume=None, **changes):
    trainer = trainer_with(*callbacks, **{"accumulate_grad_batches": 1} | changes)
    trainer.fit(Writer(model), torch.utils.data.DataLoader(tiny.new_text(12), 2), ckpt_path=resume)


def texts(count, seed=1):
    """Of the letters d to h, which the new text lacks."""
    letters = torch.randint(7, 12, (count, 8), generator=torch.Generator().manual_seed(seed))
    return torch.nn.functional.pad(letters, (1, 0))


@torch.no_grad()
def drift_on(ids, start, model):
    logits = (each.eval()(input_ids=ids).logits[:, :-1].float() for each in (start, model))
    return divergences(*logits).mean().item()


@torch.no_grad()
def new_loss(model):
    ids = torch.stack([row["labels"] for row in tiny.new_text(3)])
    return model.eval()(input_ids=ids, labels=ids).loss.item()


def test_one_argument_keeps_the_limit_saves_that_model_and_resumes_exactly(tmp_path, monkeypatch):
    def trained(resume=None, **changes):
        changes |= {
            "max_steps": 40,
            "lr_scheduler_type": "linear",
            "per_device_train_batch_size": 16,
        }
        trainer = writer(tmp_path, tiny.model(r=2, lora_dropout=0.1), **changes)
        return trainer, trainer.train(resume).metrics

    witness = tiny.Witness(tiny.model(r=2), tiny.tokenizer())
    trainer, metrics = trained(save_strategy="steps", save_steps=35)
    model = trainer.model.eval()
    assert LIMIT / 3 < witness(model) < 1.3 * LIMIT
    *_, last_step, _ = trainer.state.log_history
    assert metrics["drift"] == last_step["drift/documents"] == trainer.drift() <= LIMIT
    free = trained(ours={})[0].model.eval()
    # The feedback has done the work, and not the last pull-back.
    late = [entry["drift"] for entry in trainer.state.log_history[-7:-2]]
    assert sum(late) / len(late) < 3 * LIMIT < witness(free) / 3
    rival = two.pulled_back(witness.start, free, lambda each: witness(each) <= LIMIT)
    gain, rivals_gain = (new_loss(witness.start) - new_loss(each) for each in (model, rival))
    assert gain > 1.2 * rivals_gain

    saved = PeftModel.from_pretrained(tiny.model(), tmp_path / "checkpoint-40")
    torch.testing.assert_close(weights(saved), weights(model), rtol=0, atol=0)
    monkeypatch.delattr(protection, "own_kinds")  # nothing is written again
    resumed, _ = trained(str(tmp_path / "checkpoint-35"))
    torch.testing.assert_close(weights(resumed.model), weights(model), rtol=0, atol=0)
    keep = {"documents": limpet.Keep(max_drift=LIMIT / 5)}
    tighter = writer(tmp_path / "tighter", tiny.model(r=2), {"keep": keep}, max_steps=36)
    with warnings.catch_warnings(action="ignore", category=errors.PulledBackWarning):
        tighter.train(str(tmp_path / "checkpoint-35"))
    assert tighter.drift() <= LIMIT / 5
    (tmp_path / "checkpoint-35/limit.safetensors").write_bytes(b"cut off")
    with pytest.raises(errors.UnreadableError, match=r"limit\.safetensors"):
        resumed.train(str(tmp_path / "checkpoint-35"))


def test_lightning_writes_text_and_answers_prompts_with_the_first_weights_when_resumed(tmp_path):
    def trained(*callbacks, **changes):
        prompts = [{"prompt": " ".join(words)} for words in itertools.product("defg", repeat=2)]
        callback = PenaltyCallback(keep={"asked": prompts}, tokenizer=tiny.tokenizer())
        fit(model := tiny.model(r=2), callback, *callbacks, **changes)
        assert set(callback.report().kinds) == {"documents", "asked"}
        assert LIMIT / 3 < callback.drift() <= LIMIT
        return model.eval()

    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    model = trained(saver, enable_checkpointing=True)
    assert 0 < tiny.Witness(tiny.model(r=2), tiny.tokenizer())(model) < 1.3 * LIMIT
    resumed = trained(resume=tmp_path / "epoch=0.ckpt")
    torch.testing.assert_close(weights(resumed), weights(model), rtol=0, atol=0)


def test_the_base_reference_counts_an_earlier_fine_tune(tmp_path):
    model, witness = tiny.model(r=2), tiny.Witness(tiny.model(), tiny.tokenizer())
    for _ in range(2):
        writer(tmp_path, model, {"reference": "base"}, save_strategy="steps").train()
    assert LIMIT / 3 < witness(model.eval()) < 1.3 * LIMIT
    with pytest.raises(errors.MismatchError, match='with `reference="base"`'):
        writer(tmp_path, model).train(resume_from_checkpoint=True)


def test_it_steers_the_callers_penalty_on_the_callers_own_text(tmp_path):
    model = tiny.model()
    penalty = limpet.Penalty(model, limpet.DiagonalFisher("sample"), strength=1e9)
    trainer = writer(tmp_path, model, {"penalty": penalty, "max_drift": LIMIT}, max_steps=3)
    trainer.consolidate(own_text(model, tiny.tokenizer(), examples=16, prompts=["a b"]))
    trainer.train()
    assert (trainer.penalty, penalty.tasks, trainer.limit.kinds) == (penalty, 1, ["old"])
    assert 0 < penalty.strength < 1e6
    assert 0 < trainer.drift() <= LIMIT


def test_no_old_example_is_saved_or_uploaded(tmp_path):
    def upload_folder(*, folder_path, **_):
        shutil.copytree(folder_path, tmp_path / "hub" / str(hub.upload_folder.call_count))
        return mock.MagicMock()

    hub, old = mock.MagicMock(), texts(32)
    hub.create_repo.return_value.repo_id = "someone/model"
    hub.upload_folder.side_effect = upload_folder
    keep = {"documents": None, "private": [{"input_ids": row} for row in old[:16].tolist()]}
    pushing = {"push_to_hub": True, "hub_strategy": "checkpoint", "save_only_model": True}
    with mock.patch("transformers.trainer.hf_api", return_value=hub):
        settings = pushing | {"save_strategy": "steps", "max_steps": 2}
        trainer = writer(tmp_path / "run", tiny.model(), {"keep": keep}, **settings)
        trainer.consolidate([{"input_ids": row} for row in old[16:].tolist()])
        trainer.train()
    assert list(tmp_path.glob("hub/*/limit.safetensors"))
    assert not two.holds_an_example(tmp_path, old)


def test_an_endless_stream_is_read_in_part_and_not_through_the_collator(tmp_path):
    old, trainer = texts(64), writer(tmp_path, tiny.model())
    trainer.data_collator = mock.Mock(side_effect=AssertionError)
    trainer.consolidate(Stream(itertools.cycle({"input_ids": row} for row in old.tolist())))
    assert trainer.report().kinds["old"].predictions == 16 * 8


def test_a_duplicate_is_not_both_set_aside_and_trained_on(tmp_path):
    model, seen = tiny.model(), {False: set(), True: set()}
    trainer = writer(tmp_path, model, max_steps=6)
    trainer.consolidate(texts(16).repeat(10, 1).tolist())
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, x: seen[torch.is_grad_enabled()].update(map(tuple, x[0].tolist()))
    )
    trainer.train()
    seen[False].clear()
    trainer.limit.budgets["old"].drift()
    assert len(seen[False]) == 4
    assert len(seen[True]) > 3  # the new texts
    assert not seen[False] & seen[True]


def test_the_end_token_is_kept_although_the_collator_takes_it_for_padding(tmp_path):
    trainer = writer(tmp_path, tiny.model())
    trainer.data_collator = transformers.DataCollatorForLanguageModeling(tiny.tokenizer(), False)
    trainer.consolidate([{"input_ids": [*row, 1]} for row in texts(16).tolist()])
    assert trainer.report().kinds["old"].predictions == 4 * 9


@pytest.mark.parametrize("wide", ["lm_head", "norm"])
def test_a_bfloat16_model_with_parts_in_float32_keeps_the_limit(tmp_path, wide):
    start, model = (tiny.model().bfloat16() for _ in range(2))
    for name, layer in model.named_modules():
        if name.endswith(wide):
            layer.float()
    writer(
        tmp_path, model, {"keep": {"documents": texts(64).tolist()}}, bf16=True, max_steps=4
    ).train()
    assert LIMIT / 4 < drift_on(texts(256, 2), start.float(), model.float()) < 1.5 * LIMIT


def with_half_precision_attention(model):
    """Like FlashAttention, it follows autocast and otherwise refuses float32."""

    def attention(module, query, key, value, mask, **_):
        if query.dtype == torch.float32 and not torch.is_autocast_enabled("cpu"):
            raise RuntimeError("Only half precision is supported.")
        sdpa = torch.nn.functional.scaled_dot_product_attention
        return sdpa(query, key, value, is_causal=query.shape[2] > 1).transpose(1, 2), None

    transformers.AttentionInterface.register("half_precision", attention)
    model.config._attn_implementation = "half_precision"
    return model


@pytest.mark.parametrize("in_lightning", [False, True])
def test_a_model_that_runs_only_under_autocast_keeps_the_limit(tmp_path, in_lightning):
    model = with_half_precision_attention(tiny.model())
    if in_lightning:
        fit(
            model,
            PenaltyCallback(max_drift=LIMIT, tokenizer=tiny.tokenizer()),
            precision="bf16-mixed",
        )
    else:
        writer(tmp_path, model, bf16=True).train()
    (plain := tiny.model()).load_state_dict(model.state_dict())
    assert LIMIT / 3 < tiny.Witness(tiny.model(), tiny.tokenizer())(plain) < 1.3 * LIMIT


@pytest.mark.parametrize("in_lightning", [False, True])
def test_a_penalty_measures_a_model_that_runs_only_under_autocast(tmp_path, in_lightning):
    model, ids = with_half_precision_attention(tiny.model()), texts(4)
    penalty = limpet.Penalty(model, limpet.DiagonalFisher("empirical"), strength=1.0)
    if in_lightning:
        trainer = trainer_with(precision="bf16-mixed")
        with pytest.warns(UserWarning, match="has not run yet"):
            PenaltyCallback(penalty).consolidate(trainer, iter([{"input_ids": ids}]))
    else:
        trainer = writer(tmp_path, model, {"penalty": penalty}, bf16=True)
        trainer.consolidate([{"input_ids": row} for row in ids])
    exact = limpet.importance(tiny.model(), [{"input_ids": ids}], penalty.estimator)
    for name, values in penalty.importance().items():
        assert (values - exact[name]).norm() < 0.1 * exact[name].norm()


def test_distillation_saves_no_more_activations_than_checkpointed_training(tmp_path):
    def most_saved(ours):
        model, sizes = tiny.model(r=2), [0]
        trainer = writer(tmp_path, model, ours, gradient_checkpointing=True, max_steps=6)
        model.register_forward_pre_hook(lambda *_: sizes.append(0))

        def count(tensor):
            sizes[-1] += 1
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            result = trainer.train()
        return max(sizes), result.metrics

    limited, metrics = most_saved({"keep": {"documents": texts(16).tolist()}, "max_drift": 0.001})
    assert metrics["multiplier/documents"] > 0
    assert limited < 1.5 * most_saved({})[0]


def test_faulty_training_data_shows_before_any_writing(tmp_path):
    trainer = writer(tmp_path, tiny.model())
    trainer.train_dataset = None
    with pytest.raises(ValueError, match="train_dataset"):
        trainer.train()
    assert trainer.limit is None
