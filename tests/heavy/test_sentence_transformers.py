"""The recipe for a pretrained SentenceTransformer, on pairs of strings."""

import copy

import pytest
from sentence_transformers import SentenceTransformer

import limpet
from tests import recipes
from tests.drift.test_heads import similarity_drift
from tests.helpers import assert_same, shake


@pytest.mark.filterwarnings("error::UserWarning")
def test_in_batch_negatives():
    names = recipes.run("sentence_transformer")
    model, (batch,), scores = names["model"], names["batches"], names["scores"]
    expected = recipes.softmax_fisher(model, lambda: scores(model, batch)[0])
    actual = names["penalty"].importance()
    assert_same(actual, expected, 1e-2)


def test_the_drift_of_pairs_needs_no_forward():
    base = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    columns = {
        "anchor": ["A cat.", "It rains.", "Stocks fell."],
        "positive": ["Dog", "Wet", "Bank"],
    }
    batch = {f"{c}_{k}": v for c in columns for k, v in base.preprocess(columns[c]).items()}
    tuned, texts = shake(copy.deepcopy(base), 0.01), columns["anchor"] + columns["positive"]
    expected = similarity_drift(*(m.encode(texts, convert_to_tensor=True) for m in (base, tuned)))
    assert limpet.compare(base, tuned, [batch]).drift == pytest.approx(expected.item(), rel=1e-3)
