"""One side of a layer's curvature, as a low-rank matrix plus a diagonal."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from limpet.terms.spectra import inverse_root, precise, spectrum

# The residual diagonal is a difference, accurate to about this many rounding errors.
_ROUNDINGS = 16


class Factor(NamedTuple):
    """`U Uᵀ + diag(r)` for each group of a layer. No operation forms that matrix."""

    columns: Tensor
    """U, as (groups, width, rank)."""
    rest: Tensor
    """r, as (groups, width)."""

    @staticmethod
    def of_matrix(matrix: Tensor, rank: int) -> "Factor":
        """The leading eigenpairs of `D^(−1/2) M D^(−1/2)`, scaled back, with M's diagonal D."""
        diagonal = matrix.diagonal(0, -2, -1)
        scale = inverse_root(precise(diagonal))
        unit = precise(matrix) * scale[..., None] * scale[..., None, :]
        values, vectors = _leading(unit, rank, matrix)
        columns = vectors * values.sqrt()[..., None, :] * precise(diagonal).sqrt()[..., None]
        return _with_diagonal(columns, diagonal)

    @staticmethod
    def of_columns(columns: Tensor, diagonal: Tensor, rank: int) -> "Factor":
        """The same for `M = columns @ columnsᵀ`, given a diagonal D that is at least M's."""
        wide = precise(columns)
        unit = wide * inverse_root(precise(diagonal))[..., None]
        values, vectors = _leading(unit.mT @ unit, min(rank, columns.shape[1]), columns)
        return _with_diagonal(wide @ (vectors * (values > 0)[..., None, :]), diagonal)

    @staticmethod
    def sum(parts: "Sequence[Factor]") -> "Factor":
        """Their exact sum, which has the columns of all."""
        rest = torch.stack([part.rest for part in parts]).sum(0)
        return Factor(torch.cat([part.columns for part in parts], dim=2), rest)

    def reduced(self, rank: int) -> "Factor":
        """With at most that many columns, and the same diagonal."""
        return Factor.of_columns(self.columns, self.diagonal(), rank)

    def diagonal(self) -> Tensor:
        return self.columns.square().sum(2) + self.rest

    def trace(self) -> Tensor:
        return self.diagonal().sum(1)

    def scaled(self, scale: Tensor | float) -> "Factor":
        """By one number, or by one for each group."""
        scale = scale[:, None] if isinstance(scale, Tensor) else scale
        root = scale[..., None].sqrt() if isinstance(scale, Tensor) else scale**0.5
        return Factor(self.columns * root, self.rest * scale)

    def times(self, matrix: Tensor) -> Tensor:
        """`factor @ matrix`."""
        through = self.columns.mT.bmm(matrix)
        return (self.rest[..., None] * matrix).baddbmm_(self.columns, through)

    def after(self, matrix: Tensor) -> Tensor:
        """`matrix @ factor`."""
        through = matrix.bmm(self.columns)
        return (matrix * self.rest[:, None]).baddbmm_(through, self.columns.mT)

    def rows(self, index: Tensor) -> "Factor":
        """Restricted to those rows and columns."""
        return Factor(self.columns[:, index], self.rest[:, index])

    def padded(self, places: Tensor | slice, width: int) -> "Factor":
        """At those indices of a wider matrix, which is zero elsewhere."""
        groups, _, rank = self.columns.shape
        columns, rest = self.rest.new_zeros(groups, width, rank), self.rest.new_zeros(groups, width)
        columns[:, places], rest[:, places] = self.columns, self.rest
        return Factor(columns, rest)

    def whitened(self, scale: Tensor) -> tuple[Tensor, Tensor]:
        """Eigenvalues and eigenvectors of `V Vᵀ` in float64, for `V = diag(scale) U`."""
        unit = precise(self.columns) * precise(scale)[..., None]
        vectors, roots, _ = torch.linalg.svd(unit, full_matrices=False)
        # The columns of several tasks may be dependent, up to their rounding.
        noise = torch.finfo(self.columns.dtype).eps * roots.norm(dim=1, keepdim=True)
        return roots.square().where(roots > noise, 0), vectors

    def damped_inverse(self, damping: float) -> Callable[[Tensor], Tensor]:
        """`matrix → matrix @ (I + factor / damping)⁻¹`.

        With `E = (damping + r)^(−1/2)` and `V = E U`, that is `damping · E (I + V Vᵀ)⁻¹ E`.
        """
        root = (precise(self.rest) + damping).rsqrt()
        values, vectors = self.whitened(root)
        projection = (vectors * (values / (1 + values)).sqrt()[:, None]).to(self.rest)
        scale = (root * damping**0.5).to(self.rest)[:, None]

        def inverse(matrix: Tensor) -> Tensor:
            scaled = matrix.to(scale) * scale
            return scaled.baddbmm_(scaled.bmm(projection), projection.mT, alpha=-1).mul_(scale)

        return inverse


def _leading(matrix: Tensor, rank: int, measured_in: Tensor) -> tuple[Tensor, Tensor]:
    # `check` reports a NaN from the diagonal, more clearly than `eigh` would.
    finite = matrix.nan_to_num(0, 0, 0)
    values, vectors = spectrum(finite, torch.finfo(measured_in.dtype).eps)
    return values[..., -rank:], vectors[..., -rank:]


def _with_diagonal(columns: Tensor, diagonal: Tensor) -> Factor:
    wide = precise(diagonal)
    rest = wide - columns.square().sum(2)
    rounding = _ROUNDINGS * torch.finfo(diagonal.dtype).eps * wide
    return Factor(
        columns.to(diagonal).contiguous(), rest.masked_fill(rest < rounding, 0).to(diagonal)
    )
