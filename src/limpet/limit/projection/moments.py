"""The second moments of one layer's inputs, new and old, and the closed form on them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from limpet.errors import NotFiniteError
from limpet.support.precision import widen

DAMPING = 1e-2
"""ε. It stands for the inputs that the examples did not show."""


class Moments:
    """N and O. Each is held as its rows while those take less memory than the matrix."""

    def __init__(self) -> None:
        self._rows: dict[bool, list[tuple[Tensor, Tensor]]] = {True: [], False: []}
        self._dense: dict[bool, Tensor] = {}

    def add(self, rows: Tensor, weights: Tensor, *, new: bool) -> None:
        """Add Σ weight · row rowᵀ to N or to O. It keeps `rows`."""
        held = self._rows[new]
        held.append((rows, weights))
        if sum(each.nbytes for each, _ in held) >= 4 * rows.shape[1] ** 2:
            self._fold(new)

    def project(self, change: Tensor, fractions: Sequence[float]) -> list[Tensor]:
        """For each f, the Δ' that minimises the following, with D the diagonal of N + O.

            (1 - f) tr[(Δ' - Δ) (N + εD) (Δ' - Δ)ᵀ] + f tr[Δ' (O + εD) Δ'ᵀ]

        It is (1 - f) Δ and a ridge regression's correction, which float32 solves without loss.
        """
        if not all(self._rows[new] or new in self._dense for new in (True, False)):
            return [(1 - f) * change for f in fractions]  # nothing tells new from old
        count = sum(len(rows) for held in self._rows.values() for rows, _ in held)
        is_dual = not self._dense and count < change.shape[1]
        solve = self._over_rows if is_dual else self._over_inputs
        corrections = solve(change, fractions)
        return [(1 - f) * change + each for f, each in zip(fractions, corrections, strict=True)]

    def _fold(self, new: bool) -> None:
        if held := self._rows[new]:
            gram = _gram(_weighted(held))
            held.clear()
            self._dense[new] = gram.add_(self._dense[new]) if new in self._dense else gram

    def _over_inputs(self, change: Tensor, fractions: Sequence[float]) -> list[Tensor]:
        """f (1 - f) Δ (N - O) ((1 - f) N + f O + εD)⁻¹"""
        self._fold(True)
        self._fold(False)
        new, old = self._dense[True], self._dense[False]
        diagonal = _floored(new.diagonal() + old.diagonal())
        difference, corrections = new @ change.mT - old @ change.mT, []
        for f in fractions:
            matrix = new.lerp(old, f)
            matrix.diagonal().add_(DAMPING * diagonal)
            corrections.append(f * (1 - f) * _solve(matrix, difference).mT)
        return corrections

    def _over_rows(self, change: Tensor, fractions: Sequence[float]) -> list[Tensor]:
        """The same in the dual form, which has a row and a column for each token."""
        rows = _weighted(self._rows[True] + self._rows[False])
        count = sum(len(each) for each, _ in self._rows[True])
        is_new = (torch.arange(len(rows), device=rows.device) < count).to(rows)
        outputs = rows @ change.mT
        scale = _floored(torch.linalg.vector_norm(rows, dim=0).square()).rsqrt()
        gram, corrections = _gram(rows.mul_(scale).mT), []
        for f in fractions:
            matrix = gram.clone()
            matrix.diagonal().add_(DAMPING / (is_new - f).abs())
            targets = (is_new - (1 - f))[:, None] * outputs
            corrections.append(_solve(matrix, targets).mT @ rows * scale)
        return corrections


def _weighted(held: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    rows, weights = map(torch.cat, zip(*held, strict=True))
    return widen(rows).mul_(weights.sqrt()[:, None])


def _gram(rows: Tensor) -> Tensor:
    """rowsᵀ rows, of which only the blocks on and below the diagonal are multiplied out."""
    width = rows.shape[1]
    gram, size = rows.new_empty(width, width), max(-(-width // 6), 128)
    for start in range(0, width, size):
        block = rows[:, start:].mT @ rows[:, start : start + size]
        gram[start:, start : start + size], gram[start : start + size, start:] = block, block.mT
    return gram


def _floored(diagonal: Tensor) -> Tensor:
    """An input may be zero on every example."""
    return diagonal.clamp(min=1e-6 * float(diagonal.mean()) + 1e-20)


def _solve(matrix: Tensor, values: Tensor) -> Tensor:
    factor, failed = torch.linalg.cholesky_ex(matrix)
    if failed:
        raise NotFiniteError("A layer's inputs are not finite. Check the weights and the examples.")
    return torch.cholesky_solve(values, factor)
