"""Sentence embeddings with in-batch negatives, on a tiny BERT with random weights."""

import torch
from torch.nn import functional as F
from transformers import BertConfig, BertModel

import limpet

sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
model = BertModel(BertConfig(vocab_size=20, max_position_embeddings=8, **sizes))


def tokens(lengths):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": torch.randint(1, 20, mask.shape) * mask, "attention_mask": mask}


def embed(model, texts):
    hidden, mask = model(**texts).last_hidden_state, texts["attention_mask"][..., None]
    return F.normalize((hidden * mask).sum(1) / mask.sum(1))


def scores(model, batch):
    queries, passages = (embed(model, texts) for texts in batch)
    return 20 * queries @ passages.T, torch.arange(len(queries))


batches = [(tokens([3, 2, 4, 3]), tokens([5, 6, 4, 6]))]
penalty = limpet.Penalty(model, limpet.DiagonalFisher(), strength=100.0)
penalty.consolidate(batches, forward=scores, whole_batches=True)
