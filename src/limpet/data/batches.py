"""Counting, cutting and joining batches, and telling which of them cannot be cut."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from limpet.data.nesting import is_column, leaves, map_leaves, parts, tensors
from limpet.errors import UnsupportedError
from limpet.support.arguments import is_array

Batch = Any


@dataclass(frozen=True, eq=False)
class Whole:
    """A batch that is never cut. Its examples lie on the first axis of its outputs."""

    content: Batch
    reason: str
    rows: Tensor
    """The rows of the outputs that are measured: all, unless a subset has left some out."""


def _has_examples(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.ndim > 0


def why_ragged(batch: Batch) -> str | None:
    """Why the batch has no first axis to cut along, if it has none."""
    sizes = set()
    for leaf in leaves(batch):
        if not isinstance(leaf, Tensor):
            if is_array(leaf) or tensors(leaf):
                return f"it holds a {type(leaf).__name__}"
        elif leaf.layout != torch.strided or leaf.is_nested:
            return "it holds a sparse or nested tensor"
        elif leaf.ndim:
            sizes.add(len(leaf))
    if len(sizes) > 1:
        return f"its tensors have first axes of different lengths, {sorted(sizes)}"
    return None if sizes else "it holds no tensor with a first axis"


def list_lengths(batch: Batch) -> tuple[int, ...]:
    """Of the lists inside a batch, but for those of strings, which `take` cuts."""
    return tuple(
        len(part)
        for part in parts(batch)
        if part is not batch
        and type(part) in (list, tuple)
        and not all(isinstance(item, str) for item in part)
    )


def why_ambiguous(batch: Batch) -> str | None:
    """A list as long as the tensors may have an item for each example, as two images' boxes do."""
    if (size := count_examples(batch)) in list_lengths(batch):
        return f"it holds a list that may or may not have an item for each of its {size} rows"
    return None


def is_empty(batch: Batch) -> bool:
    return all(_has_examples(leaf) and not leaf.size(0) for leaf in leaves(batch))


def count_examples(batch: Batch) -> int:
    """Of a `Whole`, or of one whose tensors share their first axis."""
    if isinstance(batch, Whole):
        return len(batch.rows)
    return next(len(leaf) for leaf in leaves(batch) if _has_examples(leaf))


def take(batch: Batch, examples: slice | Tensor) -> Batch:
    """Some examples of a batch: views for a slice, copies for a tensor of positions."""
    if isinstance(batch, Whole):
        raise UnsupportedError(f"This batch cannot be cut, since {batch.reason}.")
    size = count_examples(batch)

    def cut(leaf: Any) -> Any:
        if _has_examples(leaf):
            return leaf[examples]
        if is_column(leaf) and len(leaf) == size and isinstance(leaf[0], str):
            return [leaf[position] for position in torch.arange(size)[examples].tolist()]
        return leaf

    return map_leaves(cut, batch)


def form_of(batch: Batch) -> Hashable:
    """What the batches of one source have in common, whatever their sizes."""
    return tuple(batch) if isinstance(batch, Mapping) else (type(batch),)


def can_join(first: Batch, second: Batch) -> bool:
    """Whether two batches differ only in their examples, and hold nothing but tensors."""

    def layout(batch: Batch) -> Batch:
        return map_leaves(lambda leaf: (leaf.shape[1:], leaf.dtype, leaf.device), batch)

    only_tensors = all(map(_has_examples, leaves([first, second])))
    return (
        only_tensors
        and repr(layout(first)) == repr(layout(second))  # unlike ==, repr sees the keys' order
    )


def join(batches: Sequence[Batch]) -> Batch:
    """One batch from several for which `can_join` holds."""
    columns = zip(*map(leaves, batches), strict=True)
    return map_leaves(lambda _: torch.cat(next(columns)), batches[0])
