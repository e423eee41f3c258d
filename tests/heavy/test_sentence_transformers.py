"""The recipe for a pretrained SentenceTransformer, on pairs of strings."""

import pytest

from tests import recipes
from tests.helpers import assert_same


@pytest.mark.filterwarnings("error::UserWarning")
def test_in_batch_negatives():
    names = recipes.run("A SentenceTransformer")
    model, (batch,), scores = names["model"], names["batches"], names["scores"]
    expected = recipes.softmax_fisher(model, lambda: scores(model, batch)[0])
    actual = names["penalty"].importance()
    assert_same(actual, expected, 1e-2)
