"""The trainer of Sentence Transformers under a limit, on a tiny model."""

import copy
import random

import datasets
import pytest
import sentence_transformers as st
import torch
import transformers
from sentence_transformers.sentence_transformer import losses, modules

from limpet import errors
from limpet.integrations.sentence_transformers import SentenceTransformerTrainer
from tests.drift.test_drift import divergences
from tests.integrations import tiny_language as tiny
from tests.integrations.by_hand import weights


def pairs(count, seed, letters):
    draws = random.Random(seed)
    texts = (" ".join(draws.choices(letters, k=5)) for _ in range(2 * count))
    return [{"anchor": text, "positive": next(texts)} for text in texts]


OLD, FRESH, NEW = pairs(96, 0, "abcde"), pairs(32, 1, "abcde"), pairs(32, 2, "efgh")


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("embedder"))
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=12, num_hidden_layers=1, initializer_range=0.3, pad_token_id=1, **sizes
    )
    torch.manual_seed(0)
    transformers.BertModel(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    parts = [modules.Transformer(folder), modules.Pooling(16), modules.Normalize()]
    return st.SentenceTransformer(modules=parts, device="cpu")


def trainer_for(folder, start, kind=SentenceTransformerTrainer, steps=12, **ours):
    model = copy.deepcopy(start)
    args = st.SentenceTransformerTrainingArguments(
        str(folder), max_steps=steps, learning_rate=0.01, save_strategy="no", disable_tqdm=True
    )
    loss = losses.MultipleNegativesRankingLoss(model)
    return kind(model, args, datasets.Dataset.from_list(NEW), loss=loss, **ours)


def drift(start, model):
    """Of each fresh anchor's similarities to the fresh positives."""
    sides = [[pair[side] for pair in FRESH] for side in ("anchor", "positive")]
    scores = (each.similarity(*map(each.encode, sides)) for each in (start, model))
    return divergences(*(20 * each for each in scores)).mean().item()


@pytest.mark.parametrize("old", [OLD, [pair["anchor"] for pair in OLD]], ids=["pairs", "strings"])
def test_similarities_are_kept_with_no_forward_to_write(tmp_path, start, old):
    limited = trainer_for(tmp_path, start, keep={"old": old})
    limited.train()
    (free := trainer_for(tmp_path, start, st.SentenceTransformerTrainer)).train()
    assert 0.01 < drift(start, limited.model) < 0.1 < drift(start, free.model) / 2


def test_forward_gets_the_columns_as_the_trainers_collator_makes_them(tmp_path, start):
    def scores(model, batch):
        anchors, positives = (
            model(features)["sentence_embedding"] for features in trainer.collect_features(batch)[0]
        )
        return 20 * anchors @ positives.T, torch.arange(len(anchors))

    trainer = trainer_for(tmp_path, start)
    trainer.consolidate(datasets.Dataset.from_list(OLD), forward=scores, whole_batches=True)
    assert trainer.drift() < 1e-6
    trainer.train()
    assert 0.01 < trainer.drift() <= 0.05
    assert drift(start, trainer.model) < 0.15


def test_without_old_data_it_says_so_and_trains_as_the_original(tmp_path, start):
    ours = trainer_for(tmp_path, start, steps=1)
    with pytest.warns(errors.LimpetWarning, match="no limit"):
        ours.train()
    (plain := trainer_for(tmp_path, start, st.SentenceTransformerTrainer, steps=1)).train()
    torch.testing.assert_close(weights(ours.model), weights(plain.model), rtol=0, atol=0)
    with pytest.raises(errors.UnsupportedError, match="keep="):
        trainer_for(tmp_path, start, max_drift=0.05).train()
