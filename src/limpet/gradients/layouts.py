"""Where the examples lie among the rows of a site."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

NO_EXAMPLE = -1
"""The owner of a row that no example's gradient reaches."""
_ALL = slice(None)


@dataclass(frozen=True)
class Regular:
    """The rows can be read as (outer, examples, inner)."""

    outer: int
    examples: int
    inner: int

    @property
    def positions(self) -> int:
        return self.outer * self.inner

    @property
    def owners(self) -> Tensor:
        rows = torch.arange(self.positions * self.examples, device="cpu")
        return rows // self.inner % self.examples

    def by_example(self, rows: Tensor, piece: slice | Tensor = _ALL) -> Tensor:
        """(rows, ...) as (examples, positions, ...), for a piece of the examples."""
        if self.outer == 1:
            return rows.unflatten(0, (self.examples, self.inner))[piece]
        grid = rows.unflatten(0, (self.outer, self.examples, self.inner))
        return grid.transpose(0, 1)[piece].flatten(1, 2)


@dataclass(frozen=True, eq=False)
class Routed:
    """The data decides each row's example, as in a mixture of experts or a batch of graphs."""

    owners: Tensor
    """On the CPU."""
    examples: int

    @cached_property
    def _order(self) -> Tensor:
        return self.owners.argsort(stable=True)

    @cached_property
    def _bounds(self) -> Tensor:
        """Where each example starts in `_order`, and where the last ends."""
        return torch.bincount(self.owners - NO_EXAMPLE, minlength=self.examples + 1).cumsum(0)

    @cached_property
    def positions(self) -> int:
        return max(1, int(self._bounds.diff().max()))

    def by_example(self, rows: Tensor, piece: slice | Tensor = _ALL) -> Tensor:
        """As in `Regular`. Examples with fewer rows than others are padded with zeros."""
        starts, ends = self._bounds[:-1][piece, None], self._bounds[1:][piece, None]
        places = starts + torch.arange(max(1, int((ends - starts).max())), device="cpu")
        padding = places >= ends
        chosen = self._order[places.masked_fill_(padding, 0)].flatten()
        gathered = rows.index_select(0, chosen.to(rows.device)).unflatten(0, places.shape)
        if padding.any():
            gathered[padding.to(rows.device)] = 0
        return gathered


Layout = Regular | Routed


def layout_of(owners: Tensor, examples: int) -> Layout:
    """A regular layout if one fits. Rows of `NO_EXAMPLE` have no gradient, and so fit anywhere."""
    positions, rest = divmod(len(owners), examples)
    if not rest:
        for regular in (Regular(1, examples, positions), Regular(positions, examples, 1)):
            if ((owners == regular.owners) | (owners == NO_EXAMPLE)).all():
                return regular
    return Routed(owners, examples)
