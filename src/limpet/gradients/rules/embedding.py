"""Table look-ups."""

from functools import cached_property

import torch
from torch import Tensor

from limpet.gradients.graph import Node
from limpet.gradients.rules.base import Site


class Embedding(Site):
    """An example's gradient for a token is the sum of δ over the places where it has that token."""

    name = "embedding"

    def __init__(self, node: Node, slot: int) -> None:
        super().__init__(node, slot)
        self.row_axes = tuple(range(len(self.output_shape) - 1))

    @property
    def applies(self) -> bool:
        return not self.node._saved_scale_grad_by_freq  # that counts tokens across the batch

    @cached_property
    def inputs(self) -> Tensor:
        return self.node._saved_indices.flatten().long()

    def rows(self, delta: Tensor) -> Tensor:
        delta = delta.reshape(-1, self.output_shape[-1])
        padding = self.node._saved_padding_idx  # −1 for none, which may come back unsigned
        if 0 <= padding < self.operand_shape[0]:
            return delta.masked_fill((self.inputs == padding).unsqueeze(1), 0)
        return delta

    def gradients(self, prepared: Tensor | None, delta: Tensor) -> Tensor:
        assert prepared is not None
        return self.add_to(delta.new_zeros(len(delta), *self.operand_shape), prepared, delta)

    def add_to(self, tables: Tensor, tokens: Tensor, delta: Tensor) -> Tensor:
        """Add to one table for each example, in place."""
        return tables.scatter_add_(1, tokens.unsqueeze(-1).expand_as(delta), delta)

    def sparse_gradients(self, tokens: Tensor, delta: Tensor) -> tuple[Tensor, Tensor]:
        """Tokens and gradients, with an example's total gradient for a token in a single row.

        Its other rows for that token are zero: dropping them would synchronise with the GPU.
        """
        ordered, order = tokens.sort(dim=1)
        first_place = order.gather(1, torch.searchsorted(ordered, tokens.contiguous()))
        sums = self.add_to(delta.new_zeros(delta.shape), first_place, delta)
        return tokens.flatten(), sums.flatten(0, 1)


class Lookup(Embedding):
    """The same, written as `table[tokens]`."""

    @cached_property
    def _index(self) -> list[Tensor | None]:
        return list(self.node._saved_indices)

    @property
    def applies(self) -> bool:
        tokens, *others = self._index
        is_table = len(self.operand_shape) == 2 and all(other is None for other in others)
        return is_table and tokens is not None and tokens.dtype in (torch.int32, torch.int64)

    @cached_property
    def inputs(self) -> Tensor:
        assert self._index[0] is not None
        device = self.node._input_metadata[0].device
        return self._index[0].flatten().to(device, torch.long) % self.operand_shape[0]

    def rows(self, delta: Tensor) -> Tensor:
        return delta.reshape(-1, self.output_shape[-1])
