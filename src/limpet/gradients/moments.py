"""Sums of `v vᵀ` over the vectors on one side of a layer: dense, or as a sketch."""

import torch
from torch import Tensor

from limpet.terms.spectra import inverse_root

_BAND = 192
# Up to this width the dense sum takes about the memory of a sketch, and less time.
NARROW_SIDE = 512
_LEAST_SKETCH = 64
_ITERATIONS = 2


class OuterProducts:
    """The dense sum. Only the upper bands are computed, which nearly halves the work."""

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

    R and the new vectors are stacked, and projected on their leading left singular vectors, with
    each entry scaled by the diagonal so far. So `Rᵀ R` never exceeds the sum. Subspace iteration
    finds those vectors in a fixed number of operations, none of which waits for the device.

    Reference: Halko, Martinsson and Tropp, "Finding structure with randomness", 2011.
    """

    def __init__(self, rank: int) -> None:
        self._kept = _sketch_rows(rank)
        self._rows: Tensor | None = None
        self._diagonal: Tensor | None = None
        self._generator: torch.Generator | None = None

    def add(self, vectors: Tensor, last: Tensor | None = None) -> None:
        """As in `OuterProducts`."""
        if last is not None:
            vectors = torch.cat([vectors, last.expand(len(vectors), -1)[..., None]], 2)
        squares = vectors.square().sum(1)
        self._diagonal = squares if self._diagonal is None else self._diagonal + squares
        rows = vectors.clone() if self._rows is None else torch.cat([self._rows, vectors], dim=1)
        if rows.shape[1] > 2 * self._kept:  # fewer rows are not worth a projection
            rows = self._projected(rows, inverse_root(self._diagonal)[:, None])
        self._rows = rows

    def _projected(self, rows: Tensor, scale: Tensor) -> Tensor:
        self._generator = self._generator or torch.Generator(rows.device).manual_seed(0)
        kept, new = rows[:, : self._kept], rows[:, self._kept :]
        # Random sums of the new rows bring in directions that are orthogonal to the old ones.
        mix = rows.new_empty(len(rows), self._kept, new.shape[1])
        leading = kept.baddbmm(mix.normal_(0, self._kept**-0.5, generator=self._generator), new)
        for _ in range(_ITERATIONS):
            leading = torch.linalg.qr(rows @ (leading * scale * scale).mT).Q.mT @ rows
        return leading

    def totals(self) -> dict[str, Tensor]:
        """`diagonal`, as (groups, width), and `columns`, which is Rᵀ."""
        if self._rows is None or self._diagonal is None:
            return {}
        return {"diagonal": self._diagonal, "columns": self._rows.mT}


def moments(width: int, rank: int | None) -> OuterProducts | Sketch:
    """For a side that will be kept dense, or truncated to a rank."""
    if rank is None or width <= max(NARROW_SIDE, 3 * _sketch_rows(rank)):
        return OuterProducts()
    return Sketch(rank)


def _sketch_rows(rank: int) -> int:
    """Extra rows keep directions that are weak so far, and may become leading ones."""
    return max(2 * rank, _LEAST_SKETCH)
