"""A sentiment classifier gains the label "question", and keeps its labels for news sentences."""

import torch
from common import data_folder, divergences, settings, show, shuffled_lines
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
)

from limpet.integrations.transformers import PenaltyTrainer

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
data, tokenizer = data_folder(__doc__), AutoTokenizer.from_pretrained(NAME)
lines = shuffled_lines(data / "ntrex/newstest2019-src.eng.txt")
news = [line for line in lines if len(line) < 90 and "?" not in line]
science = shuffled_lines(data / "arc-easy/arc_easy.jsonl")
questions = [row["query"].removeprefix("Question: ") for row in science if len(row["query"]) < 80]
new = [{**tokenizer(text), "labels": 2} for text in questions[:-64]]


def add_a_label(model):
    old, head = model.classifier, torch.nn.Linear(model.config.dim, 3)
    head.weight.data[:2], head.bias.data[:2] = old.weight.data, old.bias.data
    model.classifier, model.num_labels, model.config.num_labels = head, 3, 3


@torch.no_grad()
def logits(model, texts):
    parts = (texts[first : first + 8] for first in range(0, len(texts), 8))
    batches = (tokenizer(part, padding=True, return_tensors="pt") for part in parts)
    return torch.cat([model.eval()(**batch).logits for batch in batches])


before = logits(AutoModelForSequenceClassification.from_pretrained(NAME), news[-128:])
for run in ("free", "limited"):
    model = AutoModelForSequenceClassification.from_pretrained(NAME)
    model.distilbert.requires_grad_(False)
    arguments = TrainingArguments(**settings(steps=240, learning_rate=1e-3, batch_size=8))
    parts = {"train_dataset": new, "processing_class": tokenizer}
    if run == "free":
        trainer = Trainer(model, arguments, **parts)
    else:
        trainer = PenaltyTrainer(model, arguments, **parts, max_drift=0.05)
        trainer.consolidate(news[:-128])  # before the head grows
    add_a_label(model)
    trainer.train()
    after = logits(model, news[-128:])
    show(
        run,
        drift=divergences(before, after).mean(),
        old=(after.argmax(1) == before.argmax(1)).float().mean(),
        new=(logits(model, questions[-64:]).argmax(1) == 2).float().mean(),
    )
print(trainer.report())
