"""Language models, against the whole-vocabulary KL of each text run alone."""

import copy

import peft
import pytest
import torch
import transformers as hf
from torch.profiler import ProfilerActivity, profile

import limpet
from limpet import errors
from limpet.drift import causal_lm
from tests.drift.test_drift import divergences, through_a_file
from tests.helpers import shake

SMALL = {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 8, "pad_token_id": 0}
SMALL |= {"bos_token_id": 1, "eos_token_id": 2}
GROUPED = {"intermediate_size": 8, "num_key_value_heads": 2}


def build(kind=hf.LlamaForCausalLM, vocab_size=30, **more):
    config = kind.config_class(vocab_size=vocab_size, **SMALL | GROUPED | more)
    return shake(kind(config)).eval()


def adapted(config=peft.LoraConfig, **more):
    return shake(peft.get_peft_model(build(), config(task_type="CAUSAL_LM", **more))).eval()


MODELS = {
    "llama": build,
    "learned positions": lambda: build(hf.GPT2LMHeadModel),
    "capped, windowed": lambda: build(
        hf.Gemma2ForCausalLM, head_dim=4, final_logit_softcapping=1.0, sliding_window=16
    ),
    "scaled": lambda: build(hf.CohereForCausalLM, logit_scale=3.0),
    "convolutional": lambda: build(hf.Lfm2ForCausalLM, layer_types=["conv", "full_attention"]),
    "adapter on the head": lambda: adapted(target_modules=["lm_head"], lora_dropout=0.5),
    "prompt tuning": lambda: adapted(peft.PromptTuningConfig, num_virtual_tokens=3),
    "prefix tuning": lambda: adapted(peft.PrefixTuningConfig, num_virtual_tokens=3),
}


def chats(count=6, vocabulary=30, answer=3):
    """Batches of one, with a common system prompt, and labels on the answer."""
    system, rows = torch.randint(3, vocabulary, (10,)), []
    for i in range(count):
        ids = torch.cat([system, torch.randint(3, vocabulary, (2 + i % 4 + answer,))])[None]
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < ids.shape[1] - answer, -100)
        rows.append({"input_ids": ids, "labels": labels})
    return rows


def logits_of(model, row):
    logits = model(input_ids=row["input_ids"]).logits[:, -row["input_ids"].shape[1] : -1]
    return logits[row["labels"][:, 1:] != -100]


def true_drift(base, model, rows):
    return torch.cat([divergences(logits_of(base, r), logits_of(model, r)) for r in rows]).mean()


def gradient(model, loss):
    trained = [p for p in model.parameters() if p.requires_grad]
    parts = torch.autograd.grad(loss, trained, materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


def input_shapes(model):
    shapes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, a: shapes.append(a[0].shape))
    return shapes


@pytest.mark.parametrize("name", MODELS)
def test_value_and_gradient_are_those_of_each_text_alone(name, monkeypatch):
    model, rows = MODELS[name](), chats()
    base, drift = copy.deepcopy(model), limpet.Drift(model, rows)
    assert drift() == 0
    expected = true_drift(base, shake(model, 0.1), rows)
    true = gradient(model, expected)
    model.train()
    for logits_at_once in (2**25, 200):
        monkeypatch.setattr(causal_lm, "_CPU_LOGITS", logits_at_once)
        assert drift() == pytest.approx(expected.item(), rel=1e-3)
        assert (gradient(model, drift.loss(6)) - true).norm() < 1e-3 * true.norm()


def test_one_pass_holds_the_prefix_once_and_the_head_sees_only_what_counts():
    model, rows = build(), chats(answer=1)
    drift, shapes, heads = limpet.Drift(model, rows), input_shapes(model), []
    model.lm_head.register_forward_hook(lambda _, __, logits: heads.append(logits.shape))
    drift(), drift.loss(6)
    texts = [row["input_ids"][0].tolist() for row in rows]
    prefixes = {tuple(text[:end]) for text in texts for end in range(1, len(text))}
    assert shapes == [(1, len(prefixes))] * 2
    assert heads == [(1, 6, 30)] * 2


def test_padding_on_either_side_and_a_stored_state():
    model, ids = build(hf.GPT2LMHeadModel), torch.randint(3, 30, (3, 6))
    mask = torch.tensor([[0, 0, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0], [0, 0, 0, 0, 0, 1]])
    batch = {"input_ids": ids, "attention_mask": mask}
    state, then = limpet.Drift(model, [batch]).state_dict(), model(**batch).logits
    drift = limpet.Drift(shake(model), None)
    drift.load_state_dict(through_a_file(state))
    each = divergences(then, model(**batch).logits)[:, :-1][(mask[:, 1:] * mask[:, :-1]).bool()]
    assert drift.measure()[::2] == pytest.approx((each.mean().item(), 5), rel=1e-4)
    assert drift.loss(9).item() == pytest.approx(each.mean().item(), rel=1e-4)


def test_prompt_tuning_with_other_inputs_and_under_a_penalty():
    model, rows = MODELS["prompt tuning"](), chats(2)
    base = copy.deepcopy(model)
    drift = limpet.Drift(model, rows, whole_batches=True)
    assert limpet.importance(model, rows, limpet.DiagonalFisher("empirical"))
    expected = true_drift(base, shake(model), rows).item()
    assert drift() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("rise", [12.0, 25.0])
def test_a_first_token_that_was_very_rare_takes_over(rise):
    model, rows = build(hf.PhiForCausalLM, 8000), chats(4, 8000, answer=1) + chats(1, 8000, 70)
    model.lm_head.weight.data *= 3
    model.lm_head.bias.data[17] = -3
    base, drift = copy.deepcopy(model), limpet.Drift(model, rows)
    shake(model, 0.02).lm_head.bias.data[17] += rise
    assert logits_of(base, rows[0]).softmax(-1)[0, 17] < 1e-5
    for count, tolerance in ((4, 0.02), (5, 0.1)):
        expected, loss = true_drift(base, model, rows[:count]), drift.loss(count, start=0)
        assert loss.item() == pytest.approx(expected.item(), rel=tolerance)
        assert drift.measure(count).mean == pytest.approx(expected.item(), rel=tolerance)
        true = gradient(model, expected)
        assert (gradient(model, loss) - true).norm() < 2 * tolerance * true.norm()


def test_a_vocabulary_that_grows_counts_and_one_that_shrinks_is_refused():
    model, rows = build(vocab_size=2000), chats(vocabulary=30)
    drift, then = limpet.Drift(model, rows), torch.cat([logits_of(model, row) for row in rows])
    model.resize_token_embeddings(2500, mean_resizing=False)
    now = torch.cat([logits_of(model, row) for row in rows]).log_softmax(-1)
    expected = (then.softmax(-1) * (then.log_softmax(-1) - now[:, :2000])).sum(-1).mean()
    assert drift() == pytest.approx(expected.item(), rel=0.02)
    model.resize_token_embeddings(1500)
    with pytest.raises(errors.MismatchError, match="lacks some"):
        drift()


def test_bad_labels_and_outputs_are_refused():
    model, (row,) = build(), chats(1)
    with pytest.raises(errors.BadValueError, match="out of range"):
        limpet.Drift(model, [row | {"labels": row["input_ids"] + 30}])
    drift = limpet.Drift(model, [row])
    model.lm_head.weight.data[0] = torch.nan
    for call in (drift, drift.report, lambda: limpet.Drift(model, [row])):
        with pytest.raises(errors.NotFiniteError):
            call()


def test_a_long_text_never_has_all_its_logits(monkeypatch):
    monkeypatch.setattr(causal_lm, "_CPU_LOGITS", 2**17)
    model, ids = build(vocab_size=8000), torch.randint(8000, (1, 128))
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as seen:
        limpet.Drift(model, [{"input_ids": ids}]).loss().backward()
    assert max(event.self_cpu_memory_usage for event in seen.events()) < 128 * 8000


@pytest.mark.parametrize("reentrant", [False, True])
def test_distillation_is_checkpointed_and_recomputed_without_dropout(reentrant):
    model, rows = build(hf.GPT2LMHeadModel, num_hidden_layers=4, resid_pdrop=0.5), chats(2)
    drift = limpet.Drift(model, rows)
    shake(model).train()

    def saved_and_gradient():
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(1) or t, lambda t: t):
            loss = drift.loss(2)
        return len(sizes), gradient(model, loss)

    plain, expected = saved_and_gradient()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    saved, actual = saved_and_gradient()
    assert saved < plain / 3
    torch.testing.assert_close(actual, expected)
    assert all(module.training for module in model.modules())
