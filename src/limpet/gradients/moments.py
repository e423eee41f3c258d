"""Sums of `v vᵀ` over the vectors that pass one side of a layer: whole, or as a sketch."""

import torch
from torch import Tensor

from limpet.terms.spectra import inverse_root

_BAND = 192
# Up to this width the whole sum takes about the memory of a sketch, and less time.
NARROW_SIDE = 512
_LEAST_SKETCH = 64


class OuterProducts:
    """The whole sum. Only the upper bands are computed, which nearly halves the work."""

    def __init__(self) -> None:
        self._upper: Tensor | None = None
        self._column: Tensor | None = None
        self._corner: Tensor | int = 0

    def add(self, vectors: Tensor, last: Tensor | None = None) -> None:
        """Take (groups, count, width), and perhaps a last entry for each vector, as (count,)."""
        width = vectors.shape[-1]
        if self._upper is None:
            self._upper = vectors.new_zeros(len(vectors), width, width)
        band = _BAND if vectors.is_cpu else width
        for start in range(0, width, band):
            rows, columns = slice(start, start + band), slice(start, None)
            self._upper[:, rows, columns] += vectors[..., rows].mT @ vectors[..., columns]
        if last is not None:
            column = (last[None, None] @ vectors)[:, 0]
            self._column = column if self._column is None else self._column + column
            self._corner = self._corner + last.square().sum()

    def totals(self) -> dict[str, Tensor]:
        """`matrix`, as (groups, width, width)."""
        if self._upper is None:
            return {}
        matrix = self._upper.triu() + self._upper.triu(1).mT
        if self._column is not None:
            corner = torch.as_tensor(self._corner).to(matrix).expand(len(matrix), 1)
            last_row = torch.cat([self._column, corner], dim=1)
            matrix = torch.cat(
                [torch.cat([matrix, self._column[..., None]], 2), last_row[:, None]], 1
            )
        return {"matrix": matrix}


class Sketch:
    """The sum's exact diagonal, and a few rows R whose `Rᵀ R` is the sum's leading part.

    It is an incremental singular value decomposition of the vectors, each entry scaled by the
    diagonal so far. Rows are only ever projected, so `Rᵀ R` never exceeds the sum.
    """

    def __init__(self, rank: int) -> None:
        self._kept = _sketch_rows(rank)
        self._rows: Tensor | None = None
        self._diagonal: Tensor | None = None

    def add(self, vectors: Tensor, last: Tensor | None = None) -> None:
        """As in `OuterProducts`."""
        if last is not None:
            vectors = torch.cat([vectors, last.expand(len(vectors), -1)[..., None]], 2)
        squares = vectors.square().sum(1)
        self._diagonal = squares if self._diagonal is None else self._diagonal + squares
        scale = inverse_root(self._diagonal)[:, None]
        for piece in vectors.split(2 * self._kept, dim=1):
            rows = piece.clone() if self._rows is None else torch.cat([self._rows, piece], dim=1)
            if 2 * rows.shape[1] > 3 * self._kept:  # a few rows do not repay a decomposition
                unit = rows * scale
                gram = (unit @ unit.mT).nan_to_num_(0, 0, 0)  # the diagonal will show a NaN
                rows = torch.linalg.eigh(gram).eigenvectors[..., -self._kept :].mT @ rows
            self._rows = rows

    def totals(self) -> dict[str, Tensor]:
        """`diagonal`, as (groups, width), and `columns`, which is Rᵀ."""
        if self._rows is None or self._diagonal is None:
            return {}
        return {"diagonal": self._diagonal, "columns": self._rows.mT}


def moments(width: int, rank: int | None) -> OuterProducts | Sketch:
    """For a side that will be kept whole, or cut to a rank."""
    if rank is None or width <= max(NARROW_SIDE, 3 * _sketch_rows(rank)):
        return OuterProducts()
    return Sketch(rank)


def _sketch_rows(rank: int) -> int:
    """Spare rows keep directions that are weak so far, and may yet come to lead."""
    return max(2 * rank, _LEAST_SKETCH)
