"""Looking at a trainer's training data, without using up a stream or drawing a random number."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import nn
from torch.utils.data import IterableDataset

from limpet.errors import LimpetError
from limpet.support.seeding import seeded
from limpet.text import features, models
from limpet.text.encoding import batched, examples_of
from limpet.text.reading import is_indexed

_ROWS = 32


def try_a_batch(trainer: Any) -> None:
    """So that a fault in the training data shows now, and not after minutes of writing."""
    if not isinstance(trainer.train_dataset, IterableDataset):
        with seeded():
            next(iter(trainer.get_train_dataloader()), None)


def some_rows(trainer: Any, count: int) -> list[Mapping[str, Any]]:
    """Evenly spaced."""
    if not is_indexed(data := trainer.train_dataset) or isinstance(data, Mapping):
        return []
    with seeded():
        rows = [data[i] for i in range(0, len(data), max(1, len(data) // count))[:count]]
    return [row for row in rows if isinstance(row, Mapping)]


def some_texts(trainer: Any, model: nn.Module) -> tuple[list[Any], int | None]:
    """A few batches of a causal language model's tokenised rows, and their mean length."""
    rows, texts = some_rows(trainer, _ROWS) if models.is_causal(model) else [], []
    with suppress(LimpetError):  # other rows say nothing, and the limit can do without
        if not any(map(features.holds_media, rows)):
            texts = [text for row in rows for text in examples_of(None, row) if "labels" in text]
    if not texts:
        return [], getattr(trainer.args, "max_completion_length", None)
    length = round(sum(len(text["input_ids"]) for text in texts) / len(texts))
    return batched(texts[:_ROWS], models.padding_token(model, None)), length
