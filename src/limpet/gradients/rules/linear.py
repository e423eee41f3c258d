"""Matrix products: linear layers on vectors and sequences, Hugging Face's Conv1D, fused experts."""

from functools import cached_property
from itertools import pairwise

from torch import Tensor

from limpet.gradients.graph import Node, operation
from limpet.gradients.rules.base import Product, Site


class Linear(Product):
    """For `a @ W`, an example's gradient is Σ a δᵀ over its rows."""

    name = "linear"

    @property
    def applies(self) -> bool:
        return getattr(self.node, "_saved_alpha", 1) == 1

    @cached_property
    def inputs(self) -> Tensor:
        return self._saved("mat1" if operation(self.node) == "Addmm" else "self")

    def gradients(self, prepared: Tensor | None, delta: Tensor) -> Tensor:
        assert prepared is not None
        return (delta.mT @ prepared).mT  # laid out in memory as nn.Linear's weight is

    def input_vectors(self, inputs: Tensor) -> Tensor:
        return inputs.unsqueeze(1)

    def output_vectors(self, delta: Tensor) -> Tensor:
        return delta.unsqueeze(1)


def groups_rows(node: Node) -> bool:
    """Whether a grouped product multiplies runs of rows, each by its own matrix of a stack."""
    return (len(node._saved_self_sym_sizes), len(node._saved_mat2_sym_sizes)) == (2, 3)


class Expert(Linear):
    """One run of rows of a grouped product, and the matrix that multiplies them."""

    span: slice

    def __init__(self, node: Node, slot: int, number: int, span: slice) -> None:
        super().__init__(node, slot)
        self.number = number
        self.span = span
        self.operand_shape = self.operand_shape[1:]

    @classmethod
    def at(cls, node: Node, slot: int) -> list[Site] | None:
        if not groups_rows(node):
            return None
        runs = enumerate(pairwise([0, *node._saved_offs.tolist()]))
        return [cls(node, slot, n, slice(start, end)) for n, (start, end) in runs if end > start]

    @property
    def row_count(self) -> int:
        return int(self.span.stop - self.span.start)

    def rows(self, delta: Tensor) -> Tensor:
        return delta[self.span]

    @cached_property
    def inputs(self) -> Tensor:
        return self._saved("self", self.span)
