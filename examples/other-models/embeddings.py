"""An English embedding model learns to match German sentences, and keeps its similarities."""

import sentence_transformers as st
import torch
from common import data_folder, divergences, settings, show, shuffled_lines
from datasets import Dataset
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from limpet.integrations.sentence_transformers import SentenceTransformerTrainer

NAME = "sentence-transformers/all-MiniLM-L6-v2"
data = data_folder(__doc__)
english, german = (
    shuffled_lines(data / f"ntrex/newstest2019-{name}.txt") for name in ("src.eng", "ref.deu")
)
translations = [{"anchor": a, "positive": b} for a, b in zip(german, english, strict=True)]
translations = [pair for pair in translations if len(pair["anchor"]) < 90]
science = [
    {"anchor": row["query"].removeprefix("Question: "), "positive": row["choices"][row["gold"]]}
    for row in shuffled_lines(data / "arc-easy/arc_easy.jsonl")
    if len(row["query"]) < 80
]


def scores(model, pairs):
    """Of each anchor with each positive, at the scale of the loss."""
    sides = (model.encode([pair[side] for pair in pairs]) for side in ("anchor", "positive"))
    return 20 * model.similarity(*sides)


def accuracy(scores):
    return (scores.argmax(1) == torch.arange(len(scores))).float().mean()


model = st.SentenceTransformer(NAME)
before = scores(model, science[-128:])
show("start", new=accuracy(scores(model, translations[-96:])))
for run in ("free", "limited"):
    model = st.SentenceTransformer(NAME)
    arguments = st.SentenceTransformerTrainingArguments(**settings(20, 2e-4, batch_size=16))
    new, loss = Dataset.from_list(translations[:-96]), MultipleNegativesRankingLoss(model)
    if run == "free":
        trainer = st.SentenceTransformerTrainer(model, arguments, new, loss=loss)
    else:
        keep = {"science": science[:256]}
        trainer = SentenceTransformerTrainer(model, arguments, new, loss=loss, keep=keep)
    trainer.train()
    after = scores(model, science[-128:])
    learned = accuracy(scores(model, translations[-96:]))
    agreement = (after.argmax(1) == before.argmax(1)).float().mean()
    show(run, drift=divergences(before, after).mean(), old=agreement, new=learned)
print(trainer.report())
