"""Texts that share a row are separate examples."""

import pytest
import torch
import transformers

import limpet
from limpet import DiagonalFisher
from limpet.data.packing import unpacked
from tests import reference
from tests.data.test_huggingface import gpt2, llama
from tests.helpers import assert_same

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
TEXTS = [[1, 2, 3], [4, 1], [2, 2, 3, 4, 1], [3, 4]]
EMPIRICAL = DiagonalFisher("empirical")


def each_alone(model, texts=TEXTS):
    def call(model, ids):
        return model(input_ids=ids).logits[:, :-1]

    rows = (torch.tensor([text]) for text in texts)
    terms = (reference.fisher(model, ids, ids[:, 1:], "empirical", call=call) for ids in rows)
    return reference.mean(terms, len(texts))


def flattened(texts=TEXTS, **options):
    collator = transformers.DataCollatorWithFlattening(**options)
    return collator([{"input_ids": text} for text in texts])


def two_rows(padding):
    positions = torch.tensor([[0, 1, 2, 0, 1, padding, padding], [0, 1, 2, 3, 4, 0, 1]])
    ids = torch.tensor([TEXTS[0] + TEXTS[1] + [0, 0], TEXTS[2] + TEXTS[3]])
    return {"input_ids": ids, "position_ids": positions, "labels": ids.where(ids > 0, -100)}


def with_a_block_mask():
    batch = flattened(return_seq_idx=True)
    numbers = batch.pop("seq_idx")
    return batch | {"attention_mask": (numbers[:, None] == numbers[..., None]).tril()[:, None]}


FORMS = {
    "positions": flattened,
    "boundaries too": lambda: flattened(return_flash_attn_kwargs=True, return_seq_idx=True),
    "boundaries alone": lambda: flattened(return_flash_attn_kwargs=True, return_position_ids=False),
    "padding without a mask": lambda: two_rows(0),
    "padding with a mask": lambda: two_rows(1) | {"attention_mask": two_rows(1)["input_ids"] > 0},
    "a mask that numbers the texts": lambda: {
        "input_ids": two_rows(0)["input_ids"],
        "attention_mask": torch.tensor([[1, 1, 1, 2, 2, 0, 0], [1, 1, 1, 1, 1, 2, 2]]),
    },
    "a block mask": with_a_block_mask,
    "a pair": lambda: (
        {k: v for k, v in flattened().items() if k != "labels"},
        flattened()["labels"],
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_result_is_the_mean_over_the_texts(form):
    model = llama()
    assert_same(limpet.importance(model, [FORMS[form]()], EMPIRICAL), each_alone(model), 1e-5)


def test_a_forward_that_knows_no_padding_gets_none():
    def forward(model, batch):
        return model(batch["input_ids"]).logits[:, :-1], batch["input_ids"][:, 1:]

    model = gpt2()
    actual = limpet.importance(model, [flattened()], EMPIRICAL, forward=forward)
    assert_same(actual, each_alone(model))


def test_max_examples_counts_texts():
    model = gpt2()
    actual = limpet.importance(model, [flattened()], DiagonalFisher("empirical", max_examples=1))
    alone = [each_alone(model, [text])["transformer.ln_f.bias"] for text in TEXTS]
    assert any(torch.allclose(actual["transformer.ln_f.bias"], each) for each in alone)


@pytest.mark.parametrize("padding", [0, 1])
def test_left_padding_is_no_packing(padding):
    model, ids = gpt2(), torch.tensor([[0] * (5 - len(text)) + text for text in TEXTS])
    mask = (ids > 0).long()
    positions = (mask.cumsum(1) - 1).masked_fill(ids == 0, padding)
    batch = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
    assert next(unpacked(batch)) is batch
    assert_same(limpet.importance(model, [batch], EMPIRICAL), each_alone(model))


def test_one_long_text_does_not_pad_all_the_others():
    texts = [[1, 2]] * 50 + [[3] * 200] + [[4, 1, 2]] * 50
    parts = list(unpacked(flattened(texts)))
    assert sum(part["input_ids"].numel() for part in parts) <= 2 * sum(map(len, texts))
    assert [[t for t in row if t] for part in parts for row in part["input_ids"].tolist()] == texts


def test_what_cannot_be_shared_out_is_named():
    with pytest.raises(limpet.errors.UnsupportedError, match=r"4 texts.*'pixel_values'"):
        limpet.importance(gpt2(), [flattened() | {"pixel_values": torch.ones(3, 3, 2, 2)}])
