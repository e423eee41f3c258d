"""A layer's curvature as the Kronecker product of two dense factors."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from limpet.errors import ExtensionError
from limpet.support.tensors import pad_to
from limpet.terms import layers
from limpet.terms.base import Term
from limpet.terms.damping import Inverse, Inverses, layer_preconditioner, shared_columns
from limpet.terms.defaults import Precondition, Solve
from limpet.terms.layers import Blocks, LayerForm
from limpet.terms.spectra import inverse_root, spectrum


@dataclass(frozen=True, eq=False)
class Kronecker(LayerForm, Term):
    """`C = G ⊗ A` on a layer's weight and bias side by side: a change costs `tr(Δᵀ G Δ A) / 2`.

    Args:
        shapes: The weight, and then the bias if there is one.
        output_factor: G, as (groups, outputs, outputs). Only convolutions have several groups.
        input_factor: A, as (groups, inputs, inputs). The bias is the last input.
        transposed: The weight is stored as (inputs, outputs).
        merges: `absorb` folds two terms into one product with the partial traces of their sum.
        input_sum: S, the decayed sum of the tasks' A, for preconditioning. By default, A.
        keeps_sum: False once a newer term on the same layer holds S.

    Example:
        >>> term = Kronecker({"weight": (1, 2)}, torch.ones(1, 1, 1), 2 * torch.eye(2)[None])
        >>> term.diagonal()
        {'weight': tensor([[2., 2.]])}

    Reference: Martens and Grosse, "Optimizing neural networks with Kronecker-factored approximate
    curvature", 2015.
    """

    output_factor: Tensor
    input_factor: Tensor
    _: KW_ONLY
    transposed: bool = False
    merges: bool = False
    input_sum: Tensor | None = None
    keeps_sum: bool = True

    tag = "kronecker"

    def __post_init__(self) -> None:
        if self.keeps_sum and self.input_sum is None:
            object.__setattr__(self, "input_sum", self.input_factor.clone())

    @cached_property
    def groups(self) -> int:
        return len(self.input_factor)

    def multiply(self, changes: Mapping[str, Tensor]) -> dict[str, Tensor]:
        matrix = self.to_matrix(changes)
        return self.from_matrix(self.output_factor.bmm(matrix).bmm(self.input_factor))

    def add_product(
        self, changes: Mapping[str, Tensor], weight: float, totals: dict[str, Tensor]
    ) -> None:
        if not (parts := layers.in_place_parts(self.blocks, self.input_factor, changes, totals)):
            return self._add_sum([self], changes, weight, totals)
        outputs, inputs = self._by_block
        product = parts[0][1].mm(inputs[0])
        for (_, change, _), rows in zip(parts[1:], inputs[1:], strict=True):
            product.addmm_(change, rows)
        pieces = product.split_with_sizes([block.columns for block in self.blocks], 1)
        for (_, _, total), piece in zip(parts, pieces, strict=True):
            total.addmm_(outputs, piece, alpha=weight)
        return None

    @cached_property
    def _by_block(self) -> tuple[Tensor, Sequence[Tensor]]:
        """G, and A's rows for each block. On small layers, views cost as much as products."""
        return self.output_factor[0], self.input_factor[0].split([b.columns for b in self.blocks])

    @classmethod
    def add_products(
        cls,
        terms: Sequence[Self],
        changes: Mapping[str, Tensor],
        weight: float,
        totals: dict[str, Tensor],
    ) -> None:
        first, *others = terms
        if not others or not all(map(first._same_layer, others)):
            return super().add_products(terms, changes, weight, totals)
        return first._add_sum(terms, changes, weight, totals)

    def _add_sum(
        self,
        terms: Sequence[Self],
        changes: Mapping[str, Tensor],
        weight: float,
        totals: dict[str, Tensor],
    ) -> None:
        matrix = self.to_matrix(changes)
        total = torch.empty_like(matrix, memory_format=torch.contiguous_format)
        for index, term in enumerate(terms):
            left = term.output_factor.bmm(matrix)
            total.baddbmm_(left, term.input_factor, beta=min(index, 1), alpha=weight)
        for name, part in self.from_matrix(total).items():
            totals[name] = totals[name].add_(part) if name in totals else part

    def _times_factors(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        return self.output_factor[0] @ left, right @ self.input_factor[0]

    def diagonal(self) -> dict[str, Tensor]:
        outputs, inputs = _diagonals(self.output_factor), _diagonals(self.input_factor)
        return self.from_matrix(outputs[..., None] * inputs[..., None, :])

    def check(self) -> None:
        groups, outputs = self.output_factor.shape[:2]
        inputs = sum(block.columns for block in self.blocks)
        factors = [(self.output_factor, outputs), (self.input_factor, inputs)]
        factors += [] if self.input_sum is None else [(self.input_sum, inputs)]
        if not (
            all(block.outputs_first[0] == groups * outputs for block in self.blocks)
            and all(f.shape == (groups, n, n) and f.is_floating_point() for f, n in factors)
        ):
            raise ExtensionError(f"the factors of {self._first!r} do not fit its shape")
        super().check()
        if not all(_semidefinite(factor) for factor, _ in factors):
            raise ExtensionError(f"the curvature of {self._first!r} is negative")

    def scaled(self, factor: float) -> Self:
        return replace(self, output_factor=self.output_factor * factor)

    def decayed(self, decay: float) -> Self:
        input_sum = None if self.input_sum is None else self.input_sum * decay
        return replace(self.scaled(decay), input_sum=input_sum)

    def absorb(self, newer: Self) -> Self | None:
        """`G = Σ tr(A) G` and `A = Σ tr(G) A / Σ tr(G) tr(A)`: exact if they share a factor."""
        if not (self.merges and self._same_layer(newer)):
            return None
        old_g, old_a = self.output_factor, self.input_factor
        new_g, new_a = newer.output_factor, newer.input_factor
        inputs = _trace(old_g) * old_a + _trace(new_g) * new_a
        total = _trace(inputs)
        return replace(
            self.beside(newer)[1],
            output_factor=_trace(old_a) * old_g + _trace(new_a) * new_g,
            input_factor=(inputs / total).where(total > 0, 0),
        )

    def beside(self, newer: Self) -> tuple[Self, Self]:
        if self.input_sum is None or not self._same_layer(newer):
            return self, newer
        total = self.input_sum if newer.input_sum is None else self.input_sum + newer.input_sum
        return (
            replace(self, input_sum=None, keeps_sum=False),
            replace(newer, input_sum=total, keeps_sum=True),
        )

    def fitted(self, weights: Mapping[str, Tensor]) -> Self:
        term = self.moved(weights[self._first])
        shapes = {name: tuple(weights[name].shape) for name in self.shapes}
        if shapes == self.shapes:
            return term
        blocks = layers.blocks_of(shapes, self.transposed)
        outputs, width, columns = layers.growth(self.blocks, blocks, self.groups)

        def padded(factor: Tensor) -> Tensor:
            wide = factor.new_zeros(self.groups, width, width)
            wide[:, columns[:, None], columns] = factor
            return wide

        return replace(
            term,
            shapes=shapes,
            output_factor=pad_to(term.output_factor, (self.groups, outputs, outputs)),
            input_factor=padded(term.input_factor),
            input_sum=None if term.input_sum is None else padded(term.input_sum),
        )

    def without(self, names: Collection[str]) -> Self:
        kept = layers.columns_without(self.blocks, names)
        return replace(
            self,
            shapes={name: shape for name, shape in self.shapes.items() if name not in names},
            input_factor=self.input_factor[:, kept][..., kept],
            input_sum=None if self.input_sum is None else self.input_sum[:, kept][..., kept],
        )

    def shrunk(self, amount: float) -> Self:
        """`G ← (1 − amount) · G + amount · (tr G / n) · I`."""
        factor = self.output_factor
        mean = _trace(factor) / factor.shape[-1]
        identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
        return replace(self, output_factor=factor.lerp(mean * identity, amount))

    @classmethod
    def preconditioner(cls, terms: Sequence[Self]) -> Precondition:
        """Multiplies each layer's gradient by `(I + S / damping)⁻¹`."""
        return layer_preconditioner([t for t in terms if t.input_sum is not None], _inverses)

    @staticmethod
    def eigenbases(terms: Sequence["Kronecker"]) -> tuple[Tensor, Tensor, Tensor]:
        """The eigenvectors of the sum's two partial traces, and its diagonal in those bases."""
        outputs, inputs = [t.output_factor for t in terms], [t.input_factor for t in terms]
        left, output_sizes = _shared_basis(outputs, inputs)
        right, input_sizes = _shared_basis(inputs, outputs)
        return left, right, torch.einsum("tgo,tgi->goi", output_sizes, input_sizes)

    @classmethod
    def solver(cls, terms: Sequence[Self], damping: float) -> Solve:
        """Divides by the sum's diagonal in its `eigenbases`."""
        left, right, sizes = cls.eigenbases(terms)
        inverse = inverse_root(sizes + damping).square()

        def solve(b: Mapping[str, Tensor]) -> dict[str, Tensor]:
            product = left.mT @ terms[0].to_matrix(b) @ right
            return terms[0].from_matrix(left @ product.mul_(inverse) @ right.mT)

        return solve


def _diagonals(factors: Tensor) -> Tensor:
    return factors.diagonal(0, -2, -1)


def _trace(factors: Tensor) -> Tensor:
    return _diagonals(factors).sum(-1)[..., None, None]


def _semidefinite(factor: Tensor) -> bool:
    """Symmetric, and with no eigenvalue further below zero than float32 rounding explains."""
    factor = factor.to(torch.promote_types(factor.dtype, torch.float32))
    if (_diagonals(factor) < 0).any():
        return False
    unit = factor / _trace(factor).clamp_min(torch.finfo(factor.dtype).tiny)
    if (unit - unit.mT).abs_().gt_(1e-4).any():
        return False
    _diagonals(unit).add_(1e-4)
    return not torch.linalg.cholesky_ex(unit).info.any()


def _shared_basis(factors: list[Tensor], others: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The eigenvectors of `Σ tr(other) · factor`, and each factor's diagonal in that basis."""
    total = torch.zeros_like(factors[0])
    for factor, other in zip(factors, others, strict=True):
        total.addcmul_(factor, _trace(other))
    values, vectors = spectrum(total)
    vectors = vectors.to(total)
    sizes = torch.stack([(factor @ vectors).mul_(vectors).sum(1) for factor in factors])
    return vectors, sizes.clamp_min_(0) * (values > 0).to(total)


def _inverses(blocks: Blocks, terms: Sequence[Kronecker]) -> Inverses:
    width = sum(block.columns for block in blocks)
    total = terms[0].input_factor.new_zeros(terms[0].groups, width, width)
    for term in terms:
        assert term.input_sum is not None
        own, places = shared_columns(term.blocks, blocks), shared_columns(blocks, term.blocks)
        total[:, places[:, None], places] += term.input_sum[:, own[:, None], own]
    values, vectors = spectrum(total)
    like = total.new_zeros(())

    def inverse(damping: float) -> Inverse:
        kept = 1 / (1 + values / damping)
        right = ((vectors * kept.unsqueeze(-2)) @ vectors.mT).to(like)
        return lambda matrix: matrix.to(right).bmm(right)

    return inverse
