"""The penalty on many adapted layers of one shape, in a fixed number of batched operations.

It covers `LowRank` terms on a frozen base. `Step` has the same arithmetic for any one layer.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from limpet.penalty.held import TermGroup
from limpet.terms import LowRank
from limpet.terms.factors import Factor
from limpet.weights.adapters import Adapted, Adapter
from limpet.weights.anchors import PastAdapter

_Layer = tuple[TermGroup, Sequence[Adapter]]


def stack_layers(
    everything: Iterable[TermGroup], parameters: Mapping[str, Tensor], adapted: Adapted
) -> tuple[list[list[_Layer]], list[TermGroup]]:
    """The layers that can be stacked, in lists of one shape, and the terms that are left."""
    if not adapted:
        return [], list(everything)
    alike: dict[Hashable, list[_Layer]] = {}
    for held in everything:
        adapters = adapted.get(parameters[held.names[0]], ())
        alike.setdefault(_signature(held, adapters), []).append((held, adapters))
    rest = [held for held, _ in alike.pop(None, [])]
    return list(alike.values()), rest


def _signature(held: TermGroup, adapters: Sequence[Adapter]) -> Hashable:
    """What the layers of a stack share. None for a layer that cannot be stacked."""
    anchor, *biases = held.anchors.values()
    if not adapters or biases or anchor.values is not None or adapters[0].weight.requires_grad:
        return None
    tensors: list[Tensor] = []
    every: list[Adapter | PastAdapter] = [*adapters, *anchor.adapters]
    for term in held.terms:
        if type(term) is not LowRank or term.groups > 1:
            return None
        if any(adapter.transposed != term.transposed for adapter in every):
            return None
        tensors += term.output_columns, term.input_columns
    tensors += (factor for adapter in every for factor in (adapter.up, adapter.down))
    layouts = ((t.shape, t.dtype, t.device, t.requires_grad) for t in tensors)
    return len(adapters), *(float(adapter.scale) for adapter in every), *layouts


class LayerStack:
    """`Δ = left @ right` and `strength · C Δ`, as thin factors with the layers on a first axis."""

    def __init__(self, layers: Sequence[_Layer], strength: float) -> None:
        self.names = [held.names[0] for held, _ in layers]
        terms: list[Sequence[LowRank]] = _columns(held.terms for held, _ in layers)
        like = terms[0][0].output_columns
        self._adapters = _columns(adapters for _, adapters in layers)
        self._factors = [_stacked(adapters, like) for adapters in self._adapters]
        past = _columns(held.anchors[held.names[0]].adapters for held, _ in layers)
        parts: list[tuple[Tensor, Tensor]] = []
        for now, old in zip_longest(self._factors, (_stacked(each, like) for each in past)):
            if now and old and now[0].shape == old[0].shape:
                # B A − B₀ A₀ = (B − B₀) A + B₀ (A − A₀), in which nothing large cancels.
                parts += (now[0] - old[0], now[1]), (old[0], now[1] - old[1])
            else:
                parts += ([now] if now else []) + ([(-old[0], old[1])] if old else [])
        self._change = left, right = _sum(parts)
        left = strength * left
        self._product = _sum(
            (_cat(t.outputs for t in own).times(left), _cat(t.inputs for t in own).after(right))
            for own in terms
        )

    def values(self) -> Sequence[Tensor]:
        """`strength · Δᵀ C Δ` of each layer."""
        (left, right), (product_left, product_right) = self._change, self._product
        return ((left.mT @ product_left) * (right @ product_right.mT)).sum((1, 2)).unbind()

    def gradients(self) -> Iterator[tuple[list[Tensor], Sequence[Tensor]]]:
        """Trainable factors of one shape, with their gradients."""
        left, right = self._product
        for adapters, (up, down) in zip(self._adapters, self._factors, strict=True):
            first = adapters[0]
            if first.up.requires_grad:
                yield _each([a.up for a in adapters], left @ (first.scale * right @ down.mT))
            if first.down.requires_grad:
                yield _each([a.down for a in adapters], up.mT @ left @ right)


def _columns(rows: Iterable[Sequence[Any]]) -> list[Sequence[Any]]:
    return list(zip(*rows, strict=True))


def _stacked(adapters: Sequence[Adapter | PastAdapter], like: Tensor) -> tuple[Tensor, Tensor]:
    """`scale · up` and `down`."""
    up = torch.stack([adapter.up for adapter in adapters]).flatten(2).to(like)
    down = torch.stack([adapter.down for adapter in adapters]).flatten(2).to(like)
    return adapters[0].scale * up, down


def _cat(factors: Iterable[Factor]) -> Factor:
    return Factor(*map(torch.cat, zip(*factors, strict=True)))


def _sum(parts: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    lefts, rights = zip(*parts, strict=True)
    return (torch.cat(lefts, 2), torch.cat(rights, 1)) if lefts[1:] else (lefts[0], rights[0])


def _each(factors: list[Tensor], gradients: Tensor) -> tuple[list[Tensor], Sequence[Tensor]]:
    return factors, gradients.to(factors[0]).view(-1, *factors[0].shape).unbind()
