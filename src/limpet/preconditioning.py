"""Turning gradients away from what old tasks use."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from limpet.arguments import check_number, is_array
from limpet.curvature import split_matrix
from limpet.state.kronecker import layer_matrix
from limpet.state.memory import Memory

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
        self._inverses: dict[object, tuple[dict[str, Tensor], list[Tensor]]] = {}

    def apply(self, damping: Damping) -> None:
        key = damping_key(damping)
        if key not in self._inverses:
            with torch.inference_mode(False):
                inverses = self._invert(damping_by_layer(damping, self._names()))
            if len(self._inverses) == _DAMPINGS_KEPT:
                del self._inverses[next(iter(self._inverses))]
            self._inverses[key] = inverses
        shares, matrices = self._inverses[key]

        with torch.no_grad():
            for name, share in shares.items():
                if (gradient := self._parameters[name].grad) is not None:
                    gradient.mul_(share)
            for layer, inverse in zip(self._memory.layers, matrices, strict=True):
                parameters = {block.name: self._parameters[block.name] for block in layer.blocks}
                present = {name: p.grad for name, p in parameters.items() if p.grad is not None}
                if present:
                    absent = {
                        n: torch.zeros_like(p) for n, p in parameters.items() if p.grad is None
                    }
                    matrix = layer_matrix(layer.blocks, present | absent, layer.groups).to(inverse)
                    turned = torch.bmm(matrix, inverse, out=torch.empty_like(matrix))
                    for name, values in split_matrix(layer.blocks, turned).items():
                        if name in present:
                            present[name].copy_(values)

    def _invert(self, damping: dict[str, float]) -> tuple[dict[str, Tensor], list[Tensor]]:
        shares = {
            name: 1 / (1 + held.curvature.double() / damping[layer_of(name)])
            for name, held in self._memory.diagonals.items()
        }
        shares = {n: share.to(self._memory.diagonals[n].curvature) for n, share in shares.items()}
        matrices = []
        for layer, (values, vectors) in zip(self._memory.layers, self._spectra, strict=True):
            kept = 1 / (1 + values / damping[layer_of(layer.blocks[0].name)])
            matrices.append(((vectors * kept.unsqueeze(-2)) @ vectors.mT).to(layer.input_sum))
        return shares, matrices

    @cached_property
    def _spectra(self) -> list[tuple[Tensor, Tensor]]:
        return [_spectrum(layer.input_sum) for layer in self._memory.layers]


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
