"""The Kronecker-factored quadratic that holds one layer."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from limpet.state.diagonal import pad_to, snapshot
from limpet.state.merging import merge
from limpet.support.precision import wide_dtype
from limpet.terms.curvature import Block, Factors, kronecker_diagonal, split_matrix


def layer_matrix(blocks: tuple[Block, ...], values: Mapping[str, Tensor], groups: int) -> Tensor:
    """A layer's weight and bias side by side, as (groups, outputs, inputs)."""
    return torch.cat([block.to_columns(values[block.name], groups) for block in blocks], dim=-1)


@dataclass(frozen=True)
class HeldLayer:
    """`Σ_t tr(Δ_tᵀ G_t Δ_t A_t)`, where Δ_t is the layer's matrix less its anchor."""

    blocks: tuple[Block, ...]
    output_factors: Tensor
    """G, as (terms, groups, outputs, outputs)."""
    input_factors: Tensor
    """A, as (terms, groups, inputs, inputs)."""
    anchors: Tensor
    """(terms, groups, outputs, inputs), or one that all terms share."""
    input_sum: Tensor
    """The decayed sum of every task's A, for preconditioning, as (groups, inputs, inputs)."""

    @staticmethod
    def at(parameters: Mapping[str, Tensor], factors: Factors) -> "HeldLayer":
        anchor = _anchor(factors.blocks, parameters, len(factors.input_factor))
        outputs, inputs = factors.output_factor.to(anchor), factors.input_factor.to(anchor)
        return HeldLayer(factors.blocks, outputs[None], inputs[None], anchor, inputs.clone())

    @property
    def groups(self) -> int:
        return len(self.input_sum)

    def reanchored(self, parameters: Mapping[str, Tensor]) -> "HeldLayer":
        return replace(self, anchors=_anchor(self.blocks, parameters, self.groups))

    def decayed(self, decay: float) -> "HeldLayer":
        if decay == 1:
            return self
        return replace(
            self, output_factors=self.output_factors * decay, input_sum=self.input_sum * decay
        )

    def plus(self, new: "HeldLayer", anchors: str, merged: bool) -> "HeldLayer":
        outputs = torch.cat([self.output_factors, new.output_factors])
        inputs = torch.cat([self.input_factors, new.input_factors])
        if merged:
            outputs, inputs = merge(outputs, inputs)
        centres = new.anchors if anchors == "latest" else torch.cat([self.anchors, new.anchors])
        return HeldLayer(self.blocks, outputs, inputs, centres, self.input_sum + new.input_sum)

    def diagonal(self) -> dict[str, Tensor]:
        terms = kronecker_diagonal(self.output_factors, self.input_factors)
        return split_matrix(self.blocks, terms.sum(0))

    def without(self, names: Collection[str]) -> "HeldLayer | None":
        """The quadratic that is left when some parameters no longer count as having moved."""
        blocks = tuple(block for block in self.blocks if block.name not in names)
        if blocks == self.blocks or not blocks:
            return self if blocks else None
        kept = torch.cat([torch.full((b.columns,), b in blocks) for b in self.blocks])
        return HeldLayer(
            blocks,
            self.output_factors,
            self.input_factors[..., kept, :][..., kept],
            self.anchors[..., kept],
            self.input_sum[..., kept, :][..., kept],
        )

    def fitted(self, parameters: Mapping[str, Tensor]) -> "HeldLayer":
        """On the parameters' device and dtype, and free on any part that they have grown."""
        like = parameters[self.blocks[0].name]
        tensors = (self.output_factors, self.input_factors, self.anchors, self.input_sum)
        moved = HeldLayer(self.blocks, *(t.to(like.device, wide_dtype(like)) for t in tensors))
        blocks = tuple(replace(b, shape=tuple(parameters[b.name].shape)) for b in self.blocks)
        return moved if blocks == self.blocks else moved._grown(blocks)

    def _grown(self, blocks: tuple[Block, ...]) -> "HeldLayer":
        outputs, *others = {block.outputs_first[0] for block in blocks}
        if others or (self.groups > 1 and outputs != self.blocks[0].outputs_first[0]):
            raise ValueError(
                f"{blocks[0].name!r} grew in a way that moves the rows of its Kronecker factors "
                "(within groups, or apart from its bias). Restore its shape, or call "
                f"`penalty.release({[block.name for block in blocks]})`."
            )
        outputs //= self.groups
        places, width = [], 0
        for old, new in zip(self.blocks, blocks, strict=True):
            grid = torch.arange(width, width + new.columns).view(new.outputs_first[1:])
            places.append(grid[tuple(map(slice, old.outputs_first[1:]))].flatten())
            width += new.columns
        columns = torch.cat(places).to(self.anchors.device)

        def spread(values: Tensor) -> Tensor:
            return values.new_zeros(*values.shape[:-1], width).index_copy_(-1, columns, values)

        return HeldLayer(
            blocks,
            pad_to(self.output_factors, (*self.output_factors.shape[:2], outputs, outputs)),
            spread(spread(self.input_factors).mT),
            pad_to(spread(self.anchors), (*self.anchors.shape[:2], outputs, width)),
            spread(spread(self.input_sum).mT),
        )


def _anchor(blocks: tuple[Block, ...], parameters: Mapping[str, Tensor], groups: int) -> Tensor:
    return layer_matrix(blocks, {b.name: snapshot(parameters[b.name]) for b in blocks}, groups)[
        None
    ]
