"""Turning gradients away from what old tasks use."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, product

import torch
from torch import Tensor

from limpet.state.kronecker import HeldLayer, layer_matrix
from limpet.state.memory import Memory
from limpet.support.arguments import check_number, is_array
from limpet.terms.curvature import Block, split_matrix

Damping = float | Sequence[float] | Mapping[str, float]

_DAMPINGS_KEPT = 4


def layer_of(name: str) -> str:
    return name.rpartition(".")[0]


def damping_key(damping: Damping) -> float | tuple[float, ...] | frozenset[tuple[str, float]]:
    """The damping, checked and in a form that can be hashed."""

    def checked(value: object) -> float:
        return check_number("damping", value, zero=False)

    if isinstance(damping, Mapping):
        return frozenset((layer, checked(value)) for layer, value in damping.items())
    if isinstance(damping, list | tuple) or is_array(damping):
        return tuple(map(checked, damping))  # type: ignore[arg-type]
    return checked(damping)


def damping_by_layer(damping: Damping, names: Iterable[str]) -> dict[str, float]:
    layers = list(dict.fromkeys(map(layer_of, names)))
    key = damping_key(damping)
    if isinstance(key, float):
        return dict.fromkeys(layers, key)
    if isinstance(key, tuple) and len(key) == len(layers):
        return dict(zip(layers, key, strict=True))
    if isinstance(key, frozenset) and dict(key).keys() == set(layers):
        return dict(key)
    raise ValueError(
        f"`damping` must be one number, or one for each of the {len(layers)} layers {layers}, as a "
        f"list or by name, but got {damping}."
    )


class Preconditioner:
    """Multiplies a layer's gradient by `(I + S / damping)⁻¹`, or divides by `1 + c / damping`."""

    def __init__(
        self, memory: Memory, parameters: dict[str, Tensor], names: Callable[[], list[str]]
    ) -> None:
        self._memory = memory
        self._parameters = parameters
        self._names = names
        self._layers = _joined_layers(memory.layers)
        self._spectra: dict[tuple[Block, ...], tuple[Tensor, Tensor]] = {}
        self._inverses: dict[Hashable, _Inverses] = {}

    def apply(self, damping: Damping) -> None:
        inverses = self._inverses_for(damping)
        with torch.no_grad():
            for name, share in inverses.shares.items():
                if (gradient := self._parameters[name].grad) is not None:
                    gradient.mul_(share)
            for blocks, terms in self._layers:
                gradients = {
                    block.name: gradient
                    for block in blocks
                    if (gradient := self._parameters[block.name].grad) is not None
                }
                # A frozen bias cannot make up for the weight's move, so it leaves S too.
                if moving := tuple(block for block in blocks if block.name in gradients):
                    if moving not in inverses.matrices:
                        own_damping = inverses.damping[layer_of(moving[0].name)]
                        inverses.matrices[moving] = self._invert(moving, terms, own_damping)
                    inverse = inverses.matrices[moving]
                    matrix = layer_matrix(moving, gradients, len(inverse)).to(inverse)
                    turned = torch.bmm(matrix, inverse, out=torch.empty_like(matrix))
                    for name, values in split_matrix(moving, turned).items():
                        gradients[name].copy_(values)

    def _inverses_for(self, damping: Damping) -> "_Inverses":
        key = damping_key(damping)
        if key not in self._inverses:
            by_layer = damping_by_layer(damping, self._names())
            shares = {
                name: (1 / (1 + held.curvature.double() / by_layer[layer_of(name)])).to(held.anchor)
                for name, held in self._memory.diagonals.items()
            }
            if len(self._inverses) == _DAMPINGS_KEPT:
                del self._inverses[next(iter(self._inverses))]
            self._inverses[key] = _Inverses(by_layer, shares, {})
        return self._inverses[key]

    def _invert(self, blocks: tuple[Block, ...], terms: list[HeldLayer], damping: float) -> Tensor:
        if blocks not in self._spectra:
            self._spectra[blocks] = _spectrum(_input_sum(blocks, terms))
        values, vectors = self._spectra[blocks]
        kept = 1 / (1 + values / damping)
        return ((vectors * kept.unsqueeze(-2)) @ vectors.mT).to(terms[0].input_sum)


@dataclass(frozen=True)
class _Inverses:
    damping: dict[str, float]
    shares: dict[str, Tensor]
    matrices: dict[tuple[Block, ...], Tensor]


def _joined_layers(layers: Iterable[HeldLayer]) -> list[tuple[list[Block], list[HeldLayer]]]:
    """A layer that was held with its bias for some tasks and without for others still has one S."""
    joined: list[tuple[list[Block], list[HeldLayer]]] = []
    for layer in sorted(layers, key=lambda layer: -len(layer.blocks)):
        for blocks, terms in joined:
            if set(layer.blocks) <= set(blocks):
                terms.append(layer)
                break
        else:
            joined.append((list(layer.blocks), [layer]))
    return joined


def _input_sum(blocks: tuple[Block, ...], terms: list[HeldLayer]) -> Tensor:
    def spans(blocks: tuple[Block, ...]) -> dict[Block, slice]:
        edges = pairwise(accumulate((block.columns for block in blocks), initial=0))
        return {block: slice(*edge) for block, edge in zip(blocks, edges, strict=True)}

    width, to = sum(block.columns for block in blocks), spans(blocks)
    total = terms[0].input_sum.new_zeros(terms[0].groups, width, width)
    for term in terms:
        of = spans(term.blocks)
        for row, column in product(to.keys() & of.keys(), repeat=2):
            total[:, to[row], to[column]] += term.input_sum[:, of[row], of[column]]
    return total


def _spectrum(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Eigenvalues and eigenvectors in float64, with eigenvalues that are only rounding set to zero.

    A tiny damping would otherwise block directions that no old task uses. Rounding each entry by ε
    moves the eigenvalue of v by at most ε |v|ᵀ |S| |v|.
    """
    wide = matrix.double()
    values, vectors = torch.linalg.eigh(wide)
    rounding = (vectors.abs() * (wide.abs() @ vectors.abs())).sum(-2) * torch.finfo(
        matrix.dtype
    ).eps
    solver = values[..., -1:] * torch.finfo(torch.float64).eps
    return values.where(values > 2 * (rounding + solver), 0), vectors
