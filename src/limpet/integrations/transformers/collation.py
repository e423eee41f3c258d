"""A trainer's old data as batches. Its own collator serves only rows that limpet cannot read."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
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
from limpet.text import features, models, reading
from limpet.text.encoding import as_row, examples_of, pad
from limpet.text.preparing import MOST_PROMPTS, prepare

_ROWS_FOR_A_LENGTH = 32


def tokenizer_of(trainer: Any) -> Any:
    own = trainer.processing_class
    return getattr(trainer.data_collator, "tokenizer", None) if own is None else own


def able_to_pad(collator: Any) -> Any:
    """A tokenizer that is passed to write with makes the trainer pad, which GPT-2's cannot."""
    is_default = type(collator) is DataCollatorWithPadding
    cannot = is_default and getattr(collator.tokenizer, "pad_token", "") is None
    return default_data_collator if cannot else collator


def try_a_batch(trainer: Any) -> None:
    """So that a fault in the training data shows now, and not after minutes of writing."""
    if not isinstance(trainer.train_dataset, IterableDataset):
        with torch.random.fork_rng([]):
            next(iter(trainer.get_train_dataloader()), None)


def training_length(trainer: Any) -> int | None:
    """The mean number of tokens in a training example, where that can be seen."""
    rows = _training_rows(trainer, _ROWS_FOR_A_LENGTH)
    lengths = [
        sum(len(row.get(name, ())) for name in ("input_ids", "prompt_ids", "chosen_ids"))
        / len(row.get("seq_lengths", [0]))
        for row in rows
    ]
    mean = round(sum(lengths) / max(1, len(lengths)))
    return mean or getattr(trainer.args, "max_completion_length", None)


def training_texts(trainer: Any, model: nn.Module) -> list[Any]:
    """A few batches of a causal language model's training rows, if those are plain tokens."""
    rows = _training_rows(trainer, _ROWS_FOR_A_LENGTH)
    is_tokens = all("input_ids" in row and not features.holds_media(row) for row in rows)
    with suppress(LimpetError):  # they serve only the last pull-back, which can do without
        if is_tokens and models.is_causal(model):
            return [_encoded(trainer, model, part) for part in _in_parts(rows, 4)]
    return []


def old_rows(trainer: Any, dataset: Any) -> Any:
    """What `consolidate` is given, with the labels that the trainer's loss would give it."""
    if isinstance(dataset, Keep):
        return replace(dataset, examples=old_rows(trainer, dataset.examples))
    if (dataset := trainer.train_dataset if dataset is None else dataset) is None:
        raise BadValueError("`consolidate` needs a data set, for the trainer has none of its own.")
    first, dataset = _peeked(trainer, dataset)
    if not _is_trl(trainer, "SFTTrainer") or reading.holds_batches(dataset, first):
        return dataset
    label = partial(_labelled_as_sft, trainer)
    return _Rows(dataset, label) if reading.is_indexed(dataset) else map(label, dataset)


def prepared(trainer: Any, model: nn.Module, group: Any, keep: Keep, *, template: bool) -> Keep:
    first, rows = _peeked(trainer, keep.examples)
    collate, tokenizer = partial(_collate, trainer), tokenizer_of(trainer)
    is_row = isinstance(first, Mapping | tuple) and not reading.holds_batches(rows, first)
    has_own_collator = not type(trainer.data_collator).__module__.startswith(
        ("transformers", "trl")
    )
    has_own_collator &= trainer.data_collator is not default_data_collator
    if (
        is_row
        and has_own_collator
        and models.is_causal(model)
        and not _is_text(model, tokenizer, first)
    ):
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


def templates_strings(trainer: Any) -> bool:
    """TRL trains on prompts that are strings as they are, without the chat template."""
    return not _is_trl(trainer, "Trainer")


def all_batches(trainer: Any, model: nn.Module, group: Any, rows: Any, options: Any) -> Any:
    """This process's share of every row. Accelerate's loaders would repeat some, or drop some."""
    if isinstance(rows, DataLoader | Keep):
        raise BadValueError(
            "Without `max_drift`, `consolidate` needs a data set of single examples. For batches "
            "that are collated already, call `penalty.consolidate`."
        )
    args, tokenizer, template = trainer.args, tokenizer_of(trainer), templates_strings(trainer)
    first, rows = reading.peeked(rows)
    own = slice(args.process_index, None, args.world_size)
    if reading.holds_batches(rows, first):
        return list(rows)[own]
    collate: Callable[[list[Any]], Any] = partial(_collate, trainer)
    if not options.get("forward") and _is_text(model, tokenizer, first):
        if not models.is_causal(model) or "labels" not in examples_of(tokenizer, first)[0]:
            # The model may have to write the answers, which all processes do together.
            parts = (Keep(part) for part in _in_parts(rows, MOST_PROMPTS))
            kinds = (prepared(trainer, model, group, part, template=template) for part in parts)
            return [b for kind in kinds for b in (*kind.examples, *(kind.held_out or ()))][own]
        collate = partial(_encoded, trainer, model)
    if not reading.is_indexed(rows):
        if args.process_index > 0:
            return []
        return map(collate, _in_parts(rows, args.per_device_train_batch_size))
    return DataLoader(
        rows,
        args.per_device_train_batch_size,
        sampler=range(len(rows))[own],
        collate_fn=collate,
        num_workers=args.dataloader_num_workers,
    )


class _Rows(Dataset[Any]):
    """Rows that are not taken for batches, each changed as it is read."""

    def __init__(self, rows: Sequence[Any], change: Callable[[Any], Any] | None = None) -> None:
        self._rows, self._change = rows, change

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        return self._rows[index] if self._change is None else self._change(self._rows[index])


def _peeked(trainer: Any, examples: Any) -> tuple[Any, Any]:
    """A dict of tensors is a row, unless they have more axes than in the training rows."""
    first, examples = reading.peeked(examples)
    if isinstance(examples, DataLoader) or not isinstance(first, Mapping):
        return first, examples
    is_row = reading.holds_batches(examples, first) and not any(
        isinstance(value, Tensor) and name in row and value.ndim > torch.as_tensor(row[name]).ndim
        for row in _training_rows(trainer, 1)
        for name, value in first.items()
    )
    if is_row and not reading.is_indexed(examples):
        examples = list(islice(examples, reading.MOST_ROWS_READ))
    return first, _Rows(examples) if is_row else examples


def _training_rows(trainer: Any, count: int) -> list[Mapping[str, Any]]:
    """Evenly spaced. A stream is not read."""
    if not reading.is_indexed(data := trainer.train_dataset) or isinstance(data, Mapping):
        return []
    with torch.random.fork_rng([]):
        rows = [data[i] for i in range(0, len(data), max(1, len(data) // count))[:count]]
    return [row for row in rows if isinstance(row, Mapping)]


def _collate(trainer: Any, rows: list[Any]) -> Any:
    if models.is_sentence_transformer(trainer.model):  # whose trainer keeps every column
        return trainer.data_collator(rows)
    return trainer._get_collator_with_removed_columns(trainer.data_collator)(rows)


def _is_text(model: nn.Module, tokenizer: Any, row: Any) -> bool:
    """Whether it is for limpet to tokenise, or is the tokens of a causal language model."""
    if models.transformer(model) is None or features.holds_media(row):
        return False
    if not models.is_causal(model):
        if isinstance(row, Mapping) and models.is_sentence_transformer(model):
            return False
        is_raw = isinstance(row, str) or (isinstance(row, Mapping) and "input_ids" not in row)
        return (is_raw and tokenizer is not None) or features.lacks_answers(model, row)
    try:
        return bool(examples_of(tokenizer, row))
    except LimpetError:
        return False


def _encoded(trainer: Any, model: nn.Module, rows: list[Any]) -> Any:
    tokenizer, template = tokenizer_of(trainer), templates_strings(trainer)
    length = min(getattr(trainer.args, "max_length", None) or 2**31, models.context_length(model))
    examples = [each for row in rows for each in examples_of(tokenizer, row, template=template)]
    if any("labels" not in each for each in examples):
        raise BadValueError("Some rows have no answer. Consolidate those in a call of their own.")
    cut = [{name: values[:length] for name, values in each.items()} for each in examples]
    return pad(cut, models.padding_token(model, tokenizer))


def _labelled_as_sft(trainer: Any, given: Any) -> Any:
    """Unless it is told otherwise, `SFTTrainer` trains on the user's turns too."""
    args, row = trainer.args, as_row(given)
    if features.holds_media(row):
        return row
    if "labels" in row:  # which it prefers to the masks
        return {name: row[name] for name in row.keys() - {"completion_mask", "assistant_masks"}}
    if isinstance(given, Mapping) and "input_ids" not in row:
        if trainer._formatting_func is not None:
            row = {"text": trainer._formatting_func(given)}
        elif args.dataset_text_field in row and not {"prompt", "messages"} & row.keys():
            row = {"text": row[args.dataset_text_field]}
    if args.assistant_only_loss or (trainer.completion_only_loss and "messages" not in row):
        return row
    row.pop("completion_mask", None)
    example, *others = examples_of(tokenizer_of(trainer), row, template=False)
    is_whole = "labels" in example and not others and "input_ids" not in row
    return {"input_ids": example["input_ids"]} if is_whole else row


def _is_trl(trainer: Any, suffix: str) -> bool:
    classes = type(trainer).__mro__
    return any(c.__module__.startswith("trl.") and c.__name__.endswith(suffix) for c in classes)


def _in_parts(rows: Any, size: int) -> Iterator[list[Any]]:
    remaining = (rows[i] for i in range(len(rows))) if reading.is_indexed(rows) else iter(rows)
    return iter(lambda: list(islice(remaining, size)), [])
