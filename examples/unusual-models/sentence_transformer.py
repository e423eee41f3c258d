"""In-batch negatives on pairs of strings, with a pretrained SentenceTransformer."""

import torch
from sentence_transformers import SentenceTransformer

import limpet

model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")


def embed(model, texts):
    return model(model.preprocess(texts))["sentence_embedding"]


def scores(model, batch):
    queries, passages = (embed(model, texts) for texts in batch)
    return 20 * queries @ passages.T, torch.arange(len(queries))


batches = [
    (
        ["what do limpets eat", "how do limpets hold on", "where do snails live"],
        ["They graze on algae.", "Their foot clings to the rock.", "On land and in the sea."],
    )
]
penalty = limpet.Penalty(model, limpet.DiagonalFisher(), strength=100.0)
penalty.consolidate(batches, forward=scores, whole_batches=True)
