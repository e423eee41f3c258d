"""Real pretrained models, against the reference."""

import pytest
import torch
import transformers

import limpet
from limpet import DiagonalFisher
from tests.data.test_huggingface import padded, unpadded_fisher
from tests.helpers import assert_same


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (transformers.AutoModelForCausalLM, "distilbert/distilgpt2"),
        (
            transformers.AutoModelForSequenceClassification,
            "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        ),
    ],
    ids=["distilgpt2", "distilbert"],
)
def test_pretrained_models(kind, name):
    model, causal = kind.from_pretrained(name), "gpt" in name
    batch = padded([6, 4, 5], vocabulary=5000)
    batch["labels"] = batch["input_ids"] if causal else torch.tensor([0, 1, 1])
    penalty = limpet.Penalty(model, DiagonalFisher("empirical"), strength=1.0)
    penalty.consolidate([batch])
    assert "general path" not in penalty.describe()
    expected = unpadded_fisher(model, batch, batch["labels"], "empirical", causal)
    assert_same(penalty.importance(), expected, 1e-4)
