"""Preconditioning a layer's gradient by `(I + S / damping)⁻¹`, where S sums its input factors."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from typing import TypeVar

import torch
from torch import Tensor

from limpet.terms.defaults import Precondition
from limpet.terms.layers import Blocks, LayerForm, columns_without, layer_matrix, split_matrix

_DAMPINGS_KEPT = 4


Layer = TypeVar("Layer", bound=LayerForm)
Inverse = Callable[[Tensor], Tensor]
"""Multiplies a layer's matrix from the right."""
Inverses = Callable[[float], Inverse]
"""For each damping."""


def layer_preconditioner(
    terms: Sequence[Layer], inverses_of: Callable[[Blocks, Sequence[Layer]], Inverses]
) -> Precondition:
    """`inverses_of` gets the blocks of a layer that train, and the terms on that layer."""
    # A layer that was held with its bias for some tasks and without for others has one S.
    joined: dict[Blocks, list[Layer]] = {}
    for term in sorted(terms, key=lambda term: -len(term.blocks)):
        layer = next((b for b in joined if set(term.blocks) <= set(b)), term.blocks)
        joined.setdefault(layer, []).append(term)

    @cache
    def inverses(layer: Blocks, trained: Blocks) -> Inverses:
        return lru_cache(_DAMPINGS_KEPT)(inverses_of(trained, joined[layer]))

    def apply(gradients: Mapping[str, Tensor], damping: Mapping[str, float]) -> None:
        for layer, (first, *_) in joined.items():
            # A frozen bias cannot compensate for the weight's change, so it is left out of S.
            if trained := tuple(block for block in layer if block.name in gradients):
                inverse = inverses(layer, trained)(damping[trained[0].name])
                product = inverse(layer_matrix(trained, gradients, first.groups))
                for name, values in split_matrix(trained, product).items():
                    gradients[name].copy_(values)

    return apply


def shared_columns(blocks: Blocks, other: Blocks) -> Tensor:
    """The indices among the columns of `blocks` of those that `other` has too."""
    return torch.where(columns_without(blocks, [b.name for b in blocks if b not in other]))[0]
