"""Approximating a sum of low-rank Kronecker products by one product, and its inverse."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from limpet.terms.factors import Factor
from limpet.terms.spectra import inverse_root

Product = tuple[Factor, Factor]
"""G and A."""

# Where the residual diagonal is zero, this share of the diagonal is used for whitening.
_LEAST_REST = 1e-2


def one_product(products: Sequence[Product]) -> Product:
    """`G = Σ tr(A) G` and `A = Σ tr(G) A / Σ tr(G) tr(A)`, with the columns of all."""
    outputs = Factor.sum([g.scaled(a.trace()) for g, a in products])
    total = outputs.trace()
    inputs = [a.scaled((g.trace() / total).where(total > 0, 0)) for g, a in products]
    return outputs, Factor.sum(inputs)


def sum_solver(products: Sequence[Product], damping: float) -> Callable[[Tensor], Tensor]:
    """Approximately `(Σ G ⊗ A + damping)⁻¹`, on a layer's matrix.

    Each side is scaled so that its diagonal part is the identity, and split into the directions of
    its columns and all the others. The sum is taken as diagonal there, with one value for those.
    """
    g, a = (Factor(f.columns[..., :0], torch.ones_like(f.rest)) for f in products[0])
    products = [*products, (g, a.scaled(damping))]
    outputs, inputs = map(_Directions, one_product(products))
    sizes = sum(outputs.sizes(g)[..., None] * inputs.sizes(a)[:, None] for g, a in products)
    inverse = inverse_root(torch.as_tensor(sizes)).square()
    row_scale, column_scale = outputs.scale[..., None], inputs.scale[:, None]

    def solve_rows(rows: Tensor, inverse: Tensor) -> Tensor:
        along = rows @ inputs.vectors
        others = rows.baddbmm_(along, inputs.vectors.mT, alpha=-1).mul_(inverse[..., -1:])
        return others.baddbmm_(along * inverse[..., :-1], inputs.vectors.mT)

    def solve(matrix: Tensor) -> Tensor:
        matrix = (matrix * row_scale).mul_(column_scale)
        along = outputs.vectors.mT @ matrix
        others = solve_rows(matrix.baddbmm_(outputs.vectors, along, alpha=-1), inverse[:, -1:])
        others.baddbmm_(outputs.vectors, solve_rows(along, inverse[:, :-1]))
        return others.mul_(row_scale).mul_(column_scale)

    return solve


class _Directions:
    def __init__(self, factor: Factor) -> None:
        self.scale = inverse_root(factor.rest.maximum(_LEAST_REST * factor.diagonal()))
        values, vectors = factor.whitened(self.scale)
        self.vectors = (vectors * (values > 0)[:, None]).to(self.scale)
        self._others = ((self.scale > 0).sum(1).to(values) - (values > 0).sum(1)).to(self.scale)

    def sizes(self, factor: Factor) -> Tensor:
        """A factor's size along each direction, and last its mean size along the others."""
        columns, rest = factor.columns * self.scale[..., None], factor.rest * self.scale.square()
        squares = self.vectors.square()
        along = (self.vectors.mT @ columns).square().sum(2) + (squares * rest[..., None]).sum(1)
        left = (rest * (1 - squares.sum(2)).clamp_min(0)).sum(1)  # the columns lie within them
        others = (left / self._others).where(self._others > 0, 0)
        return torch.cat([along, others[:, None]], dim=1)
