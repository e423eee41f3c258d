"""A trainer's old data as batches. Its own collator serves only rows that limpet cannot read."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset
from transformers import DataCollatorWithPadding, default_data_collator

from limpet import Keep
from limpet.errors import BadValueError, LimpetError
from limpet.integrations.transformers import training_data, trl_rows
from limpet.text import features, models, reading
from limpet.text.encoding import examples_of, pad
from limpet.text.preparing import MOST_PROMPTS, Collate, prepare


def tokenizer_of(trainer: Any) -> Any:
    own = trainer.processing_class
    return getattr(trainer.data_collator, "tokenizer", None) if own is None else own


def able_to_pad(collator: Any) -> Any:
    """A tokenizer that is passed to write with makes the trainer pad, which GPT-2's cannot."""
    is_default = type(collator) is DataCollatorWithPadding
    cannot = is_default and getattr(collator.tokenizer, "pad_token", "") is None
    return default_data_collator if cannot else collator


def old_rows(trainer: Any, dataset: Any) -> Any:
    """What `consolidate` is given, with the labels that the trainer's loss would give it."""
    if isinstance(dataset, Keep):
        return replace(dataset, examples=old_rows(trainer, dataset.examples))
    if (dataset := trainer.train_dataset if dataset is None else dataset) is None:
        raise BadValueError("`consolidate` needs a data set, for the trainer has none of its own.")
    if not trl_rows.is_sft(trainer) or isinstance(dataset, DataLoader):
        return dataset
    first, dataset = reading.peeked(dataset)
    if reading.holds_batches(dataset, first):
        return dataset
    label = partial(trl_rows.labelled_as_sft, trainer)
    return _Rows(dataset, label) if reading.is_indexed(dataset) else map(label, dataset)


def prepared(trainer: Any, model: nn.Module, group: Any, keep: Keep, *, template: bool) -> Keep:
    """A bounded part of a kind's examples."""
    first, rows = reading.peeked(keep.examples)
    collate, tokenizer = _collator(trainer), tokenizer_of(trainer)
    if not _holds_batches(trainer, rows, first):
        # Rows that `prepare` would take for batches, or refuse.
        unread = models.is_causal(model) and not _is_text(model, tokenizer, first)
        if reading.holds_batches(rows, first) or (unread and _has_own_collator(trainer)):
            rows = features.collated(model, reading.distinct_rows(rows, hashlib.sha256()), collate)
    return prepare(
        model,
        tokenizer,
        replace(keep, examples=rows),
        collate=collate,
        max_length=getattr(trainer.args, "max_length", None),
        template=template,
        seed=trainer.args.seed,
        group=group,
    )


def all_batches(trainer: Any, model: nn.Module, group: Any, rows: Any, options: Any) -> Any:
    """This process's share of every row. Accelerate's loaders would repeat some, or drop some."""
    if isinstance(rows, DataLoader | Keep):
        raise BadValueError(
            "Without `max_drift`, `consolidate` needs a data set of single examples. For batches "
            "that are collated already, call `penalty.consolidate`."
        )
    args, tokenizer = trainer.args, tokenizer_of(trainer)
    own = slice(args.process_index, None, args.world_size)
    first, rows = reading.peeked(rows)
    if _holds_batches(trainer, rows, first):
        return list(rows)[own]
    collate, workers = _collator(trainer), args.dataloader_num_workers
    if not options.get("forward") and _is_text(model, tokenizer, first):
        if not models.is_causal(model) or "labels" not in examples_of(tokenizer, first)[0]:
            # The model may have to write the answers, which all processes do together.
            template, parts = trl_rows.templates_strings(trainer), _in_parts(rows, MOST_PROMPTS)
            kinds = (prepared(trainer, model, group, Keep(p), template=template) for p in parts)
            return [b for kind in kinds for b in (*kind.examples, *(kind.held_out or ()))][own]
        collate, workers = partial(_encoded, trainer, model), 0
    size = args.per_device_train_batch_size
    if reading.is_indexed(rows):
        share = range(len(rows))[own]
        return DataLoader(rows, size, sampler=share, collate_fn=collate, num_workers=workers)
    if args.process_index > 0:
        return []
    if isinstance(rows, IterableDataset):
        return DataLoader(rows, size, collate_fn=collate, num_workers=workers)
    return map(collate, _in_parts(rows, size))


class _Rows(Dataset[Any]):
    """Each is changed as it is read."""

    def __init__(self, rows: Any, change: Callable[[Any], Any]) -> None:
        self._rows, self._change = rows, change

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        return self._change(self._rows[index])


def _holds_batches(trainer: Any, examples: Any, first: Any) -> bool:
    """A dict of tensors is a row, unless it has rows of tokens, or more axes than in training."""
    if not reading.holds_batches(examples, first):
        return False
    if isinstance(examples, DataLoader) or "input_ids" in getattr(first, "keys", list)():
        return True
    if not isinstance(first, Mapping):
        return bool(training_data.some_rows(trainer, 1))  # which are dicts
    return any(
        isinstance(value, Tensor) and name in row and value.ndim > torch.as_tensor(row[name]).ndim
        for row in training_data.some_rows(trainer, 1)
        for name, value in first.items()
    )


def _collator(trainer: Any) -> Collate:
    if models.is_sentence_transformer(trainer.model):  # whose trainer keeps every column
        return trainer.data_collator
    return trainer._get_collator_with_removed_columns(trainer.data_collator)


def _has_own_collator(trainer: Any) -> bool:
    return not trainer.data_collator.__module__.startswith(("transformers.", "trl."))


def _is_text(model: nn.Module, tokenizer: Any, row: Any) -> bool:
    """Whether it is for limpet to tokenise or answer, or is the tokens of a causal model."""
    if models.transformer(model) is None or features.holds_media(row):
        return False
    if models.is_causal(model):
        try:
            return bool(examples_of(tokenizer, row))
        except LimpetError:
            return False
    if not isinstance(row, Mapping) or models.is_sentence_transformer(model):
        return isinstance(row, str)
    is_raw = "input_ids" not in row and any(isinstance(value, str) for value in row.values())
    return (is_raw and tokenizer is not None) or features.lacks_answers(model, row)


def _encoded(trainer: Any, model: nn.Module, rows: list[Any]) -> Any:
    tokenizer, template = tokenizer_of(trainer), trl_rows.templates_strings(trainer)
    length = getattr(trainer.args, "max_length", None) or models.context_length(model)
    examples = [each for row in rows for each in examples_of(tokenizer, row, template=template)]
    if any("labels" not in each for each in examples):
        raise BadValueError("Some rows have no answer. Consolidate those in a call of their own.")
    cut = [{name: values[:length] for name, values in each.items()} for each in examples]
    return pad(cut, models.padding_token(model, tokenizer))


def _in_parts(rows: Any, size: int) -> Iterator[list[Any]]:
    remaining = (rows[i] for i in range(len(rows))) if reading.is_indexed(rows) else iter(rows)
    return iter(lambda: list(islice(remaining, size)), [])
