"""What one factored layer adds up over a task, and the term that this becomes."""

import torch
from torch import Tensor

from limpet.gradients.moments import moments
from limpet.terms import Kronecker, LowRank, Term
from limpet.terms.factors import Factor
from limpet.terms.layers import Blocks

Totals = dict[tuple[str, str, int], Tensor]
"""By side, part and process. Sketches do not add up, so each process's has a key of its own."""


class LayerSums:
    """Vectors come as (examples, groups, positions, width). Inputs are reordered by `order`."""

    def __init__(self, blocks: Blocks, groups: int, order: Tensor | None, rank: int | None) -> None:
        self.blocks = blocks
        self._order = order
        self._outputs = moments(blocks[0].outputs_first[0] // groups, rank)
        self._inputs = moments(sum(block.columns for block in blocks), rank)
        self._count: Tensor | int = 0

    def add_outputs(self, vectors: Tensor) -> None:
        self._outputs.add(_by_group(vectors))

    def add_inputs(self, vectors: Tensor, weights: Tensor | None) -> None:
        """A vector of weight zero, such as padding, may hold anything."""
        if weights is None:
            weights = roots = vectors.new_ones(len(vectors), vectors.shape[2])
        else:
            weights = weights.to(vectors)
            roots = weights.sqrt()[:, None, :, None]
            vectors = (vectors * roots).masked_fill_(roots == 0, 0)
        self._count = self._count + weights.sum()
        # The bias is a column whose input is always one.
        self._inputs.add(_by_group(vectors), roots.flatten() if len(self.blocks) == 2 else None)

    def totals(self, process: int) -> Totals:
        outputs, inputs = self._outputs.totals(), self._inputs.totals()
        if not (outputs and inputs):
            return {}
        inputs = {part: self._ordered(part, values) for part, values in inputs.items()}
        return {("inputs", "count", 0): torch.as_tensor(self._count)} | {
            (side, part, process if part == "columns" else 0): values
            for side, parts in (("outputs", outputs), ("inputs", inputs))
            for part, values in parts.items()
        }

    def _ordered(self, part: str, values: Tensor) -> Tensor:
        if self._order is None:
            return values
        bias = torch.arange(len(self._order), values.shape[1], device=self._order.device)
        order = torch.cat([self._order, bias])
        return values[:, order][:, :, order] if part == "matrix" else values[:, order]


def _by_group(vectors: Tensor) -> Tensor:
    return vectors.transpose(0, 1).flatten(1, 2)


def layer_term(
    blocks: Blocks, totals: Totals, examples: int, rank: int | None, merges: bool
) -> Term:
    """From the totals of all processes, which it overwrites."""
    shapes, transposed = {block.name: block.shape for block in blocks}, blocks[0].transposed
    counts = {"outputs": examples, "inputs": float(totals["inputs", "count", 0]) or 1}
    if rank is None:
        dense = (totals[side, "matrix", 0].div_(count) for side, count in counts.items())
        return Kronecker(shapes, *dense, transposed=transposed, merges=merges)
    outputs, inputs = (_factor(totals, side, count, rank) for side, count in counts.items())
    merged_rank = rank if merges else None
    return LowRank(shapes, *outputs, *inputs, transposed=transposed, merged_rank=merged_rank)


def _factor(totals: Totals, side: str, count: float, rank: int) -> Factor:
    if (side, "matrix", 0) in totals:
        return Factor.of_matrix(totals[side, "matrix", 0].div_(count), rank)
    sketches = [values for key, values in totals.items() if key[:2] == (side, "columns")]
    columns = torch.cat(sketches, dim=2).div_(count**0.5)
    return Factor.of_columns(columns, totals[side, "diagonal", 0].div_(count), rank)
