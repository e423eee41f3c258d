"""A bounded part of examples as people have them, and telling rows from batches."""

import hashlib
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from numbers import Number
from os import PathLike
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from limpet.errors import BadTypeError, BadValueError
from limpet.support.tensors import raw_bytes
from limpet.text.chats import is_chat

MOST_ROWS_READ = 8192
_AXES_OF_A_ROW = {"input_ids": 1, "input_values": 1, "input_features": 2, "pixel_values": 3}


def peeked(examples: Any) -> tuple[Any, Any]:
    """The first item, and the examples with it still in them."""
    if isinstance(examples, str | bytes | PathLike | Mapping) or not (
        isinstance(examples, Iterable) or is_indexed(examples)
    ):
        raise BadTypeError(
            "The examples to keep must be a list, a data set or a stream, but are a "
            f"{type(examples).__name__}. Put a single example or batch in a list, and take one "
            "split of a `DatasetDict`."
        )
    with torch.random.fork_rng([]):  # a DataLoader draws a seed
        items = list(islice(_in_order(examples), 1))
    if not items:
        raise BadValueError("The examples to keep are empty. Give some, or leave the kind out.")
    return items[0], chain(items, examples) if isinstance(examples, Iterator) else examples


def holds_batches(examples: Any, first: Any) -> bool:
    if isinstance(examples, DataLoader):
        return True
    if isinstance(first, str) or is_chat(first):
        return False
    if isinstance(first, Mapping):
        for key, value in first.items():
            for name, axes in _AXES_OF_A_ROW.items():
                if str(key).endswith(name):
                    return isinstance(value, Tensor) and value.ndim > axes
    if is_indexed(examples) and not isinstance(examples, Sequence):
        return False  # a data set
    if isinstance(first, Mapping | list | tuple):
        values = list(first.values() if isinstance(first, Mapping) else first)
        return any(isinstance(value, Tensor) for value in values) and not any(
            isinstance(value, str | Number) or getattr(value, "ndim", 1) == 0 for value in values
        )
    return not (isinstance(first, Tensor) and first.ndim == 1 and not first.is_floating_point())


def distinct_rows(examples: Any, digest: Any) -> Iterator[Any]:
    """Drawn from all that has a length, and else the first. Each row enters `digest`."""
    rows: Iterable[Any] = examples
    if is_indexed(examples):
        size, row = len(examples), getattr(examples, "__getitem__")  # noqa: B009
        digest.update(str(size).encode())
        rows = map(row, random.Random(0).sample(range(size), min(size, MOST_ROWS_READ)))
    seen = set()
    for each in islice(rows, MOST_ROWS_READ):
        if (key := row_digest(each)) not in seen:
            seen.add(key)
            digest.update(key)
            yield each


def row_digest(value: Any) -> bytes:
    if isinstance(value, Mapping):
        parts = [row_digest(pair) for pair in sorted(value.items()) if pair[1] is not None]
    elif isinstance(value, list | tuple) and not (value and isinstance(value[0], Number)):
        parts = [row_digest(each) for each in value]
    elif isinstance(value, Tensor):
        parts = [bytes(raw_bytes(value))]
    elif hasattr(value, "tobytes"):  # an array or an image
        parts = [value.tobytes()]
    else:
        parts = [repr(value).encode(errors="replace")]
    return hashlib.sha256(b"".join(parts)).digest()


def is_indexed(examples: Any) -> bool:
    # A stream of `datasets` has `__getitem__` for its columns, and may be given a length.
    indexed = hasattr(examples, "__len__") and hasattr(examples, "__getitem__")
    return indexed and not isinstance(examples, IterableDataset)


def _in_order(examples: Any) -> Iterator[Any]:
    if is_indexed(examples):
        return (examples[i] for i in range(len(examples)))
    return iter(examples)
