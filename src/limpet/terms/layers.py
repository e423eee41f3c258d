"""A layer's weight and bias side by side, as the one matrix that factored terms act on."""

import math
from abc import abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from limpet.errors import MismatchError
from limpet.support.tensors import corner
from limpet.terms.defaults import Products
from limpet.weights.changes import Change, Thin


@dataclass(frozen=True)
class Block:
    """A parameter as columns of its layer's matrix, which is (groups, outputs, inputs)."""

    name: str
    shape: tuple[int, ...]
    transposed: bool = False
    """The parameter is stored as (inputs, outputs), as in Hugging Face's Conv1D."""

    @property
    def outputs_first(self) -> tuple[int, ...]:
        return self.shape[::-1] if self.transposed else self.shape

    @cached_property
    def columns(self) -> int:
        return math.prod(self.outputs_first[1:])

    def to_matrix(self, values: Tensor) -> Tensor:
        if values.ndim == 2:
            return values.T if self.transposed else values
        return values.reshape(-1, self.columns)

    def to_columns(self, values: Tensor, groups: int) -> Tensor:
        return (values.T if self.transposed else values).reshape(groups, -1, self.columns)

    def from_columns(self, columns: Tensor) -> Tensor:
        values = columns.reshape(self.outputs_first)
        return values.T if self.transposed else values


Blocks = tuple[Block, ...]
Parts = list[tuple[slice, Tensor, Tensor]]


class LayerForm(Products):
    """A form `G ⊗ A` on a layer's matrix: what `Kronecker` and `LowRank` share."""

    transposed: bool
    takes_thin = True

    @cached_property
    def blocks(self) -> Blocks:
        return blocks_of(self.shapes, self.transposed)

    @property
    @abstractmethod
    def groups(self) -> int: ...

    @abstractmethod
    def _times_factors(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        """`G @ left` and `right @ A`, for a layer of one group."""

    def to_matrix(self, values: Mapping[str, Tensor]) -> Tensor:
        """A tensor for the weight and one for the bias, as (groups, outputs, inputs)."""
        return layer_matrix(self.blocks, values, self.groups)

    def from_matrix(self, matrix: Tensor) -> dict[str, Tensor]:
        """The inverse of `to_matrix`."""
        return split_matrix(self.blocks, matrix)

    def multiply_thin(self, changes: Mapping[str, Change]) -> Mapping[str, Change]:
        if self.groups > 1:
            return super().multiply_thin(changes)
        return _split_thin(self.blocks, *self._times_factors(*_thin_matrix(self.blocks, changes)))

    def _same_layer(self, other: Self) -> bool:
        return (self.blocks, self.groups) == (other.blocks, other.groups)


def blocks_of(shapes: Mapping[str, tuple[int, ...]], transposed: bool) -> Blocks:
    return tuple(Block(n, s, bool(transposed) and len(s) == 2) for n, s in shapes.items())


def layer_matrix(blocks: Blocks, values: Mapping[str, Tensor], groups: int) -> Tensor:
    columns = [block.to_columns(values[block.name], groups) for block in blocks]
    return columns[0] if len(columns) == 1 else torch.cat(columns, dim=-1)


def split_matrix(blocks: Blocks, matrix: Tensor) -> dict[str, Tensor]:
    """A layer's matrix as one tensor for each parameter."""
    pieces = matrix.split([block.columns for block in blocks], dim=-1)
    return {b.name: b.from_columns(piece) for b, piece in zip(blocks, pieces, strict=True)}


def in_place_parts(
    blocks: Blocks, factor: Tensor, changes: Mapping[str, Tensor], totals: Mapping[str, Tensor]
) -> Parts:
    """Each block's columns, with its change and a view of its total as (outputs, columns).

    It is empty unless matrix products with the factor can be added straight into the totals.
    """
    parts, start = [], 0
    for block in blocks:
        total = totals.get(block.name)
        if total is None or total.dtype != factor.dtype or len(factor) > 1:
            return []
        if total.ndim > 2 and not total.is_contiguous():
            return []
        span = slice(start, start := start + block.columns)
        parts.append((span, block.to_matrix(changes[block.name]), block.to_matrix(total)))
    return parts


def parts_times(parts: Parts, right: Tensor) -> Tensor:
    """`change @ right`, with the change as the layer's matrix."""
    (span, change, _), *others = parts
    product = change @ right[span]
    for span, change, _ in others:
        product.addmm_(change, right[span])
    return product


def _thin_matrix(blocks: Blocks, changes: Mapping[str, Change]) -> tuple[Tensor, Tensor]:
    """The matrix of a layer of one group as (outputs, rank) times (rank, inputs)."""
    lefts, rights = [], []
    for block in blocks:
        change = changes[block.name]
        if isinstance(change, Thin):
            lefts.append(change.right.T if block.transposed else change.left)
            rights.append(change.left.T if block.transposed else change.right)
        else:
            lefts.append(block.to_matrix(change))
            rights.append(torch.eye(block.columns, dtype=change.dtype, device=change.device))
    if len(blocks) == 1:
        return lefts[0], rights[0]
    return torch.cat(lefts, dim=1), torch.block_diag(*rights)


def _split_thin(blocks: Blocks, left: Tensor, right: Tensor) -> dict[str, Change]:
    """The inverse of `_thin_matrix`."""
    parts: dict[str, Change] = {}
    for block, piece in zip(blocks, right.split([b.columns for b in blocks], dim=1), strict=True):
        if len(block.shape) < 2:
            parts[block.name] = block.from_columns(left @ piece)
        elif block.transposed:
            parts[block.name] = Thin(piece.T, left.T, block.shape)
        else:
            parts[block.name] = Thin(left, piece, block.shape)
    return parts


def columns_without(blocks: Blocks, names: Collection[str]) -> Tensor:
    """True for each column of the parameters that are not named."""
    return torch.cat([torch.full((b.columns,), b.name not in names, device="cpu") for b in blocks])


def growth(old: Blocks, new: Blocks, groups: int) -> tuple[int, int, Tensor]:
    """Of a layer that has grown: its outputs per group, its inputs, its old columns' indices."""
    outputs, *others = {block.outputs_first[0] for block in new}
    if others or (groups > 1 and outputs != old[0].outputs_first[0]):
        raise MismatchError(
            f"{new[0].name!r} grew in a way that moves the rows of its Kronecker factors "
            "(within groups, or apart from its bias). Restore its shape, or call "
            f"`penalty.release({[block.name for block in new]})`."
        )
    places, width = [], 0
    for before, now in zip(old, new, strict=True):
        grid = torch.arange(width, width + now.columns, device="cpu").view(now.outputs_first[1:])
        places.append(grid[corner(before.outputs_first[1:])].flatten())
        width += now.columns
    return outputs // groups, width, torch.cat(places)
