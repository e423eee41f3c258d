"""A batch with the reference model's predictions for it, and how these are stored."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Any

import torch
from torch import Tensor

from limpet.data.batches import Batch, Whole, count_examples, take
from limpet.data.nesting import tensors
from limpet.drift.references import REFERENCES, Reference
from limpet.errors import MismatchError


@dataclass(frozen=True)
class MicroBatch:
    batch: Batch
    reference: Reference

    @property
    def examples(self) -> int:
        return count_examples(self.batch)

    @property
    def content(self) -> Batch:
        return self.batch.content if isinstance(self.batch, Whole) else self.batch

    def take(self, start: int, most: int) -> "MicroBatch":
        """Up to `most` examples, or all if they cannot be cut."""
        if isinstance(self.batch, Whole) or not self.reference.can_be_cut:
            return self
        examples = slice(start, start + most)
        return MicroBatch(take(self.batch, examples), self.reference.take(examples))


def encode(micro_batches: Sequence[MicroBatch]) -> tuple[list[dict[str, Any]], dict[str, Tensor]]:
    """What JSON can hold of each, and copies of the tensors."""
    outlines, values = [], dict[str, Tensor]()
    for place, part in enumerate(micro_batches):
        try:
            batch = _outline(part.content)
        except TypeError:
            batch = None
        outlines.append(
            {
                "batch": batch,
                "whole": part.examples if isinstance(part.batch, Whole) else None,
                "memory": type(part.reference).__name__,
            }
        )
        for role, each in {"batch": tensors(part.content), "memory": part.reference.values}.items():
            values |= {f"{place}.{role}.{i}": tensor.clone() for i, tensor in enumerate(each)}
    return outlines, values


def decode(
    outlines: list[dict[str, Any]], values: Mapping[str, Any], present: Sequence[MicroBatch]
) -> list[MicroBatch]:
    """A present batch is kept if it is the stored one, for its classes cannot be stored."""

    def numbered(prefix: str) -> list[Tensor]:
        keys = takewhile(values.__contains__, (f"{prefix}.{i}" for i in count()))
        return [values[key].to("cpu", copy=True) for key in keys]

    micro_batches = []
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
        reference = numbered(f"{place}.memory")
        if not reference:
            raise KeyError(f"{place}.memory.0")
        micro_batches.append(MicroBatch(batch, REFERENCES[outline["memory"]](reference)))
    return micro_batches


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
