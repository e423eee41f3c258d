"""Batches for classifiers, encoder-decoders, embedding models and others that are not causal."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from limpet.errors import BadValueError
from limpet.text import models
from limpet.text.chats import IGNORED
from limpet.text.encoding import as_row, batched
from limpet.text.rows import standard_row
from limpet.text.seq2seq import with_answers
from limpet.text.writer import Writer

MOST_ROWS, MOST_VALUES = 1024, 2**26
_BATCH_SIZE, _EMBEDDED_TOGETHER = 8, 32
_MASKED_SHARE = 0.15
_MEDIA = {"image", "images", "audio", "video", "videos"}
_MEDIA |= {"pixel_values", "pixel_values_videos", "input_features", "input_values"}
_LABELS = ("labels", "label", "label_ids")
_NOT_TEXT = {*_LABELS, "score", "scores", "label_text", "id", "idx", "dataset_name"}
_TEXT_COLUMNS = (
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("text",),
    ("prompt",),
)


def holds_media(row: Any) -> bool:
    return isinstance(row, Mapping) and any(row.get(name) is not None for name in _MEDIA)


def lacks_answers(model: nn.Module, batch: Any) -> bool:
    return (
        models.is_encoder_decoder(model)
        and isinstance(batch, Mapping)
        and all(batch.get(name) is None for name in ("labels", "decoder_input_ids"))
    )


def rows_of(batches: Iterable[Mapping[str, Any]]) -> Iterator[dict[str, Tensor]]:
    for batch in batches:
        columns = {key: value for key, value in batch.items() if isinstance(value, Tensor)}
        for values in zip(*columns.values(), strict=True):
            yield dict(zip(columns, values, strict=True))


def collated(model: nn.Module, rows: Iterable[Any], collate: Callable[[list[Any]], Any]) -> Any:
    """An embedding model's drift compares the rows of a batch, so its batches are large."""
    rows, size = _bounded(rows), _BATCH_SIZE
    count = max(1, len(rows) // size)
    if models.is_sentence_transformer(model):
        count = max(1, len(rows) // _EMBEDDED_TOGETHER, min(2, len(rows) // _BATCH_SIZE))
    with torch.random.fork_rng([]):  # a collator may draw, as one that masks tokens does
        torch.default_generator.manual_seed(0)
        return [collate(rows[first::count]) for first in range(count)]


def batches(
    writer: Writer,
    processor: Any,
    rows: Iterator[Any],
    collate: Callable[[list[Any]], Any] | None,
    max_length: int,
) -> Any:
    model, first = writer.model, next(rows)
    rows = chain([first], rows)
    if models.is_sentence_transformer(model):
        if isinstance(first, str) or collate is None:
            return collated(model, rows, lambda some: _embedded(model, some))
        return collated(model, rows, collate)
    if models.transformer(model) is None:
        return collated(model, rows, collate or default_collate)
    if collate and _needs_collator(model, writer.tokenizer, first):
        return collated(model, rows, collate)

    inputs = _bounded(_inputs(writer, as_row(row), max_length) for row in rows)
    padding = models.padding_token(model, writer.tokenizer)
    if models.is_encoder_decoder(model):
        inputs = with_answers(writer, inputs, padding)
    shared = set.intersection(*map(set, inputs))
    if not getattr(processor, "return_attention_mask", True) and "input_ids" not in shared:
        shared.discard("attention_mask")
    inputs = [{key: row[key] for key in row if key in shared} for row in inputs]
    # Without a padding token, a classifier on a decoder takes one text at a time.
    alone = "input_ids" in shared and models.setting(model, "pad_token_id") is None
    return batched(inputs, padding, 1 if alone else _BATCH_SIZE)


def _needs_collator(model: nn.Module, tokenizer: Any, row: Any) -> bool:
    """It does unless it is text, or holds the model's one main input and at most plain labels."""
    if not isinstance(row, Mapping):
        return isinstance(row, tuple)
    row = as_row(row)
    mains = row.keys() & (_MEDIA | {"input_ids"})
    if not mains:
        return tokenizer is None or not any(isinstance(value, str) for value in row.values())
    return (
        len(mains) > 1
        or not mains <= models.input_names(model)
        or not _is_numeric(row.get("labels", 0))
    )


def _inputs(writer: Writer, row: dict[str, Any], max_length: int) -> dict[str, Any]:
    model, accepted = writer.model, models.input_names(writer.model)
    if not row.keys() & accepted & (_MEDIA | {"input_ids"}):
        row = row | _tokenised(writer, row, max_length)
    label = next((row[name] for name in _LABELS if name in row), None)
    inputs = {k: v for k, v in row.items() if k in accepted and k not in _LABELS and _is_numeric(v)}
    if isinstance(label, str):
        label = (models.setting(model, "label2id") or {}).get(label)
    if _is_numeric(label) and not (isinstance(label, int) and label < 0):  # -1 is "unknown"
        inputs["labels"] = label
    elif type(models.transformer(model)).__name__.endswith("ForMaskedLM"):
        inputs |= _masked(writer, torch.as_tensor(inputs["input_ids"]).tolist())
    if "input_values" in inputs:
        inputs.setdefault("attention_mask", [1] * len(inputs["input_values"]))
    return inputs


def _tokenised(writer: Writer, row: dict[str, Any], max_length: int) -> dict[str, Any]:
    tokenizer, answer = writer.tokenizer, None
    strings = tuple(k for k, v in row.items() if isinstance(v, str) and k not in _NOT_TEXT)
    names = next((names for names in _TEXT_COLUMNS if {*names} <= {*strings}), strings)
    texts = [row[name] for name in names]
    if models.is_encoder_decoder(writer.model) and strings:
        standard = standard_row(row.items()) or {}
        texts, answer = [standard.get("prompt", standard.get("text"))], standard.get("completion")
    if tokenizer is None or len(texts) not in (1, 2) or holds_media(row):
        raise BadValueError(
            f"limpet cannot make the model's inputs from a row with the columns {list(row)}. Pass "
            "`text` and the tokenizer, rows that the processor has prepared, or batches."
        )
    cut = {"truncation": True, "max_length": min(max_length, tokenizer.model_max_length)}
    target = {} if answer is None else {"labels": tokenizer(text_target=answer, **cut)["input_ids"]}
    return dict(tokenizer(*texts, **cut)) | target


def _masked(writer: Writer, tokens: list[int]) -> dict[str, list[int]]:
    """A masked language model's predictions of tokens that it can see say little."""
    mask = getattr(writer.tokenizer, "mask_token_id", None)
    if mask is None:
        return {}
    places = [i for i, token in enumerate(tokens) if writer.text([token])]
    hidden = writer.draws.sample(places, min(len(places), 1 + int(_MASKED_SHARE * len(places))))
    return {
        "input_ids": [mask if i in hidden else token for i, token in enumerate(tokens)],
        "labels": [token if i in hidden else IGNORED for i, token in enumerate(tokens)],
    }


def _embedded(model: Any, rows: list[Any]) -> dict[str, Any]:
    """Features of strings, or of each column under its name, as the trainer's collator has them."""
    if isinstance(rows[0], str):
        return dict(model.preprocess(rows))
    return {
        f"{name}_{key}": value
        for name in rows[0]
        if name not in _NOT_TEXT
        for key, value in model.preprocess([row[name] for row in rows]).items()
    }


def _bounded(rows: Iterable[Any]) -> list[Any]:
    taken, values = [], 0
    for row in islice(rows, MOST_ROWS):
        taken.append(row)
        if (values := values + _size(row)) >= MOST_VALUES:
            break
    return taken


def _size(value: Any) -> int:
    if isinstance(value, Mapping | tuple):
        return sum(map(_size, value.values() if isinstance(value, Mapping) else value))
    if isinstance(value, list):
        return len(value) * _size(value[0]) if value else 0
    return torch.Size(getattr(value, "shape", ())).numel()


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_numeric, value[:1]))
    return isinstance(value, Number) or hasattr(value, "dtype")
