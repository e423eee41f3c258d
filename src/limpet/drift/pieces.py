"""A batch with what the model predicted for it, and how such pieces are stored."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Any

import torch
from torch import Tensor

from limpet.data.batches import Batch, Whole, count_examples, take
from limpet.data.nesting import tensors
from limpet.drift.memories import KINDS, Memory
from limpet.errors import MismatchError


@dataclass(frozen=True)
class Piece:
    batch: Batch
    memory: Memory
    predictions: float

    @property
    def examples(self) -> int:
        return count_examples(self.batch)

    @property
    def content(self) -> Batch:
        return self.batch.content if isinstance(self.batch, Whole) else self.batch

    def take(self, start: int, most: int) -> "Piece":
        """Up to `most` examples, or all if they cannot be parted."""
        if isinstance(self.batch, Whole) or not self.memory.can_be_cut:
            return self
        examples = slice(start, start + most)
        return Piece(take(self.batch, examples), self.memory.take(examples), self.predictions)


def encode(pieces: Sequence[Piece]) -> tuple[list[dict[str, Any]], dict[str, Tensor]]:
    """What JSON can hold of each, and copies of the tensors."""
    outlines, values = [], dict[str, Tensor]()
    for place, piece in enumerate(pieces):
        try:
            batch = _outline(piece.content)
        except TypeError:
            batch = None
        outlines.append(
            {
                "batch": batch,
                "whole": piece.examples if isinstance(piece.batch, Whole) else None,
                "memory": type(piece.memory).__name__,
                "predictions": piece.predictions,
            }
        )
        for role, each in {"batch": tensors(piece.content), "memory": piece.memory.values}.items():
            values |= {f"{place}.{role}.{i}": tensor.clone() for i, tensor in enumerate(each)}
    return outlines, values


def decode(
    outlines: list[dict[str, Any]], values: Mapping[str, Any], present: Sequence[Piece]
) -> list[Piece]:
    """A present batch is kept if it is the stored one, for its classes cannot be stored."""

    def numbered(prefix: str) -> list[Tensor]:
        keys = takewhile(values.__contains__, (f"{prefix}.{i}" for i in count()))
        return [values[key].to("cpu", copy=True) for key in keys]

    pieces = []
    for place, outline in enumerate(outlines):
        stored = numbered(f"{place}.batch")
        if place < len(present) and _same(tensors(present[place].content), stored):
            batch = present[place].content
        elif outline["batch"] is not None:
            batch = _filled(outline["batch"], iter(stored))
        else:
            raise MismatchError(
                "The state is of other batches than this Drift's, and they held objects that "
                "cannot be stored. Create the Drift on the same batches, in the same order."
            )
        if outline["whole"] is not None:
            batch = Whole(batch, "it was stored so", torch.arange(outline["whole"], device="cpu"))
        memory = numbered(f"{place}.memory")
        if not memory:
            raise KeyError(f"{place}.memory.0")
        pieces.append(Piece(batch, KINDS[outline["memory"]](memory), float(outline["predictions"])))
    return pieces


def _same(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(
        a.dtype == b.dtype and torch.equal(a.to_dense(), b.to_dense())
        for a, b in zip(first, second, strict=True)
    )


def _outline(part: Any) -> list[Any]:
    if isinstance(part, Tensor):
        return ["tensor", None]
    if isinstance(part, Mapping) and all(isinstance(key, str) for key in part):
        return ["dict", {key: _outline(value) for key, value in part.items()}]
    if type(part) in (list, tuple):
        return [type(part).__name__, [_outline(value) for value in part]]
    if isinstance(part, str | int | float | None):
        return ["plain", part]
    raise TypeError(part)


def _filled(outline: list[Any], stored: Iterator[Tensor]) -> Any:
    kind, content = outline
    if kind == "dict":
        return {key: _filled(value, stored) for key, value in content.items()}
    if kind in ("list", "tuple"):
        parts = [_filled(value, stored) for value in content]
        return parts if kind == "list" else tuple(parts)
    return next(stored) if kind == "tensor" else content
