"""Padded Hugging Face batches, against the reference on each sequence without its padding."""

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

import limpet
from limpet import DiagonalFisher
from tests import reference
from tests.helpers import assert_same, shake, treatments

LENGTHS = [4, 2, 3, 4, 3]
SMALL = {"vocab_size": 5, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 4}


def gpt2():
    config = transformers.GPT2Config(**SMALL, n_positions=8, bos_token_id=0, eos_token_id=0)
    return shake(transformers.GPT2LMHeadModel(config).double())


def llama():
    config = transformers.LlamaConfig(**SMALL, intermediate_size=4)
    return shake(transformers.LlamaForCausalLM(config).double())


def lora():
    config = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    return shake(get_peft_model(gpt2(), config).double())


def checkpointed_gpt2():
    model = gpt2()
    model.gradient_checkpointing_enable()
    return model


def bert(head=transformers.BertForSequenceClassification):
    config = transformers.BertConfig(**SMALL, intermediate_size=4, num_labels=3)
    return shake(head(config).double())


def padded(lengths=LENGTHS, vocabulary=5, left=False):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if left else mask
    ids = torch.randint(1, vocabulary, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask.long()}


def unpadded_fisher(model, batch, labels, kind, causal=False):
    def call(model, ids):
        logits = model(input_ids=ids).logits
        return logits[:, :-1] if causal else logits

    terms = []
    for ids, mask, y in zip(
        batch["input_ids"], batch["attention_mask"].bool(), labels, strict=True
    ):
        y = y[mask][int(causal) :] if y.ndim else y
        terms.append(reference.fisher(model, ids[mask][None], y[None], kind, call=call))
    return reference.mean(terms, len(terms))


@pytest.mark.parametrize("kind", ["exact", "empirical"])
@pytest.mark.parametrize("build", [gpt2, llama, lora, checkpointed_gpt2])
def test_causal_labels_are_shifted_and_padding_is_left_out(build, kind):
    model, batch = build(), padded()
    ids = batch["input_ids"]
    expected = unpadded_fisher(model, batch, ids, kind, causal=True)
    tolerance = 1e-5 if build is llama else 1e-7  # its norm computes in float32
    by_label = {"input_ids": ids, "labels": ids.masked_fill(batch["attention_mask"] == 0, -100)}
    for form in (batch, transformers.BatchEncoding(batch | {"labels": ids}), by_label):
        assert_same(limpet.importance(model, [form], DiagonalFisher(kind)), expected, tolerance)


def test_left_padding_and_a_prompt_that_is_not_predicted():
    model, batch = llama(), padded(left=True)
    labels = batch["input_ids"].clone()
    labels[0, :3] = -100
    actual = limpet.importance(model, [batch | {"labels": labels}], DiagonalFisher("empirical"))
    assert_same(actual, unpadded_fisher(model, batch, labels, "empirical", causal=True), 1e-5)


@pytest.mark.parametrize("kind", ["exact", "empirical"])
@pytest.mark.parametrize(
    ("head", "shape"),
    [
        (transformers.BertForSequenceClassification, (5,)),
        (transformers.BertForTokenClassification, (5, 4)),
        (transformers.BertForMaskedLM, (5, 4)),
    ],
)
def test_bert(head, shape, kind):
    model, batch, labels = bert(head), padded(), torch.randint(3, shape)
    actual = limpet.importance(model, [batch | {"labels": labels}], DiagonalFisher(kind))
    assert_same(actual, unpadded_fisher(model, batch, labels, kind))


def t5():
    config = transformers.T5Config(
        vocab_size=5, d_model=4, d_kv=2, d_ff=4, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    return transformers.T5ForConditionalGeneration(config).double().eval()


def bart_decoder():
    config = transformers.BartConfig(
        vocab_size=5, d_model=4, decoder_layers=1, decoder_attention_heads=2, decoder_ffn_dim=4
    )
    return transformers.BartForCausalLM(config).double().eval()


class Wrapper(torch.nn.Module):
    def __init__(self, inner, head=None):
        super().__init__()
        self.inner, self.head = inner, head or torch.nn.Identity()

    def forward(self, **inputs):
        return self.head(self.inner(**inputs).logits)


def test_a_tagger_on_a_language_model_is_not_shifted():
    model = Wrapper(gpt2(), torch.nn.Linear(5, 3).double())
    batch, labels = padded([4, 4]), torch.randint(3, (2, 4))
    actual = limpet.importance(model, [batch | {"labels": labels}], DiagonalFisher("empirical"))
    call = lambda model, ids: model(input_ids=ids)  # noqa: E731
    assert_same(actual, reference.fisher(model, batch["input_ids"], labels, "empirical", call=call))


@pytest.mark.parametrize("build", [bert, t5])
def test_more_padding_leaves_kronecker_factors_alone_under_forward_too(build):
    model, batch = build(), padded()
    labels = {"labels": torch.randint(3, (5,) if build is bert else (5, 3))}
    longer = {key: torch.nn.functional.pad(values, (0, 7)) for key, values in batch.items()}
    estimator = limpet.KroneckerFisher("empirical")
    expected = limpet.importance(model, [batch | labels], estimator)
    for forward in (None, lambda model, batch: (model(**batch), batch["labels"])):
        actual = limpet.importance(model, [longer | labels], estimator, forward=forward)
        assert_same(actual, expected, 1e-5)


@pytest.mark.parametrize("build", [t5, bart_decoder])
def test_models_that_do_not_shift_agree_with_their_own_loss_even_when_wrapped(build):
    model = build()
    batch = padded() | {
        "labels": torch.tensor([[1, 2, 3, 4], [4, 1, -100, -100]] + [[2, 2, 3, -100]] * 3)
    }
    terms = []
    for n in range(5):
        example = {key: values[n : n + 1] for key, values in batch.items()}
        total = model(**example).loss * (example["labels"] != -100).sum()
        terms.append({name: g**2 for name, g in reference.gradient(model, total).items()})
    for prefix, outer in (("", model), ("inner.", Wrapper(model))):
        actual = limpet.importance(outer, [batch], DiagonalFisher("empirical"))
        assert_same(actual, {prefix + n: v for n, v in reference.mean(terms, 5).items()}, 1e-5)


@pytest.mark.parametrize("build", [gpt2, llama, bert, lora])
def test_every_parameter_has_a_fast_rule(build):
    how = treatments(build(), [padded()] * 2)
    assert {name: words for name, words in how.items() if "fast rule" not in words} == {}


@pytest.mark.parametrize("build", [gpt2, bert])
@pytest.mark.parametrize(
    "estimator", [limpet.KroneckerFisher(), limpet.HessianFree("eigenvector", tolerance=1e-2)]
)
def test_other_estimators_survive_padding(build, estimator):
    model, batch = build(), padded()
    batch["labels"] = torch.randint(3, (5,)) if build is bert else batch["input_ids"]
    singles = [
        {key: v[n : n + 1, :length] if v.ndim == 2 else v[n : n + 1] for key, v in batch.items()}
        for n, length in enumerate(LENGTHS)
    ]
    expected = limpet.importance(model, singles, estimator)
    assert_same(limpet.importance(model, [batch], estimator), expected)


def test_shift_labels_win_over_labels():
    model, ids = gpt2(), torch.randint(5, (3, 4))
    shifted = ids.roll(-1, dims=1)
    shifted[:, [0, -1]] = -100
    batch = {"input_ids": ids, "labels": ids, "shift_labels": shifted}
    expected = reference.fisher(
        model, ids, ids[:, 2:], "empirical", call=lambda m, x: m(input_ids=x).logits[:, 1:-1]
    )
    assert_same(limpet.importance(model, [batch], DiagonalFisher("empirical")), expected)


def test_features_beside_their_labels_go_as_keywords():
    model, batch, labels = bert(), padded(), torch.randint(3, (5,))
    actual = limpet.importance(model, [(batch, labels)], DiagonalFisher("empirical"))
    assert_same(actual, unpadded_fisher(model, batch, labels, "empirical"))
