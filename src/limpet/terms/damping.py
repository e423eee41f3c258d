"""Preconditioning a layer's gradient by `(I + S / damping)⁻¹`, where S sums its input factors."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from limpet.terms.base import Turn
from limpet.terms.layers import Blocks, columns_without, layer_matrix, split_matrix

_DAMPINGS_KEPT = 4


class Factored(Protocol):
    @property
    def blocks(self) -> Blocks: ...

    @property
    def groups(self) -> int: ...


Held = TypeVar("Held", bound=Factored)
Inverse = Callable[[Tensor], Tensor]
"""Multiplies a layer's matrix from the right."""
Inverses = Callable[[float], Inverse]
"""For each damping."""


def layer_preconditioner(
    terms: Sequence[Held], inverses_of: Callable[[Blocks, Sequence[Held]], Inverses]
) -> Turn:
    """`inverses_of` gets the blocks of a layer that train, and the terms on that layer."""
    # A layer that was held with its bias for some tasks and without for others has one S.
    joined: dict[Blocks, list[Held]] = {}
    for term in sorted(terms, key=lambda term: -len(term.blocks)):
        layer = next((b for b in joined if set(term.blocks) <= set(b)), term.blocks)
        joined.setdefault(layer, []).append(term)

    @cache
    def inverses(layer: Blocks, moving: Blocks) -> Inverses:
        return lru_cache(_DAMPINGS_KEPT)(inverses_of(moving, joined[layer]))

    def turn(gradients: Mapping[str, Tensor], damping: Mapping[str, float]) -> None:
        for layer, (first, *_) in joined.items():
            # A frozen bias cannot make up for the weight's move, so it leaves S too.
            if moving := tuple(block for block in layer if block.name in gradients):
                inverse = inverses(layer, moving)(damping[moving[0].name])
                turned = inverse(layer_matrix(moving, gradients, first.groups))
                for name, values in split_matrix(moving, turned).items():
                    gradients[name].copy_(values)

    return turn


def shared_columns(blocks: Blocks, other: Blocks) -> Tensor:
    """The places among the columns of `blocks` of those that `other` has too."""
    return torch.where(columns_without(blocks, [b.name for b in blocks if b not in other]))[0]
