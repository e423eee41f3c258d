"""A layer's curvature as the Kronecker product of two low-rank-plus-diagonal factors."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from limpet.errors import ExtensionError, NotFiniteError
from limpet.support.tensors import all_finite
from limpet.terms import layers
from limpet.terms.base import Term
from limpet.terms.damping import Inverses, layer_preconditioner, shared_columns
from limpet.terms.defaults import Precondition, Solve
from limpet.terms.factors import Factor
from limpet.terms.layers import Blocks, LayerForm
from limpet.terms.products import one_product, sum_solver


@dataclass(frozen=True, eq=False)
class LowRank(LayerForm, Term):
    """`C = G ⊗ A` as in `Kronecker`, where each factor is `U Uᵀ + diag(r)` with `r ≥ 0`.

    Its size, and the cost of a LoRA step, are linear in the layer's width.

    Args:
        shapes: The weight, and then the bias if there is one.
        output_columns: G's U, as (groups, outputs, columns). Only convolutions have several groups.
        output_rest: G's r, as (groups, outputs).
        input_columns: A's U, as (groups, inputs, columns). The bias is the last input.
        input_rest: A's r, as (groups, inputs).
        transposed: The weight is stored as (inputs, outputs).
        merged_rank: `absorb` folds two terms into one whose factors have this many columns.
        sum_columns: The U of S, the decayed sum of the absorbed tasks' A. By default, S is A.
        sum_rest: The r of S.
        sum_scale: The decay that S has still to be multiplied by. Preconditioning reads S.

    Example:
        >>> outputs = torch.ones(1, 1, 1), torch.zeros(1, 1)
        >>> inputs = torch.ones(1, 2, 1), torch.tensor([[1.0, 2.0]])
        >>> LowRank({"weight": (1, 2)}, *outputs, *inputs).diagonal()
        {'weight': tensor([[2., 3.]])}

    Reference: Martens and Grosse, "Optimizing neural networks with Kronecker-factored approximate
    curvature", 2015.
    """

    output_columns: Tensor
    output_rest: Tensor
    input_columns: Tensor
    input_rest: Tensor
    _: KW_ONLY
    transposed: bool = False
    merged_rank: int | None = None
    sum_columns: Tensor | None = None
    sum_rest: Tensor | None = None
    sum_scale: float = 1.0

    tag = "low-rank"
    copies_base = False

    @property
    def groups(self) -> int:
        return len(self.input_rest)

    @property
    def outputs(self) -> Factor:
        """G."""
        return Factor(self.output_columns, self.output_rest)

    @property
    def inputs(self) -> Factor:
        """A."""
        return Factor(self.input_columns, self.input_rest)

    @property
    def _own_sum(self) -> Factor | None:
        if self.sum_columns is None or self.sum_rest is None:
            return None
        return Factor(self.sum_columns, self.sum_rest)

    def _input_sum(self) -> Factor:
        return (self._own_sum or self.inputs).scaled(self.sum_scale)

    def _with(self, **sides: Factor) -> Self:
        """With other factors, given as `output`, `input` or `sum`."""
        changed: dict[str, Any] = {}
        for side, factor in sides.items():
            changed |= {f"{side}_columns": factor.columns, f"{side}_rest": factor.rest}
        return replace(self, **changed)

    def _with_inputs(self, change: Callable[[Factor], Factor]) -> Self:
        term = self._with(input=change(self.inputs))
        return term if self._own_sum is None else term._with(sum=change(self._own_sum))

    def multiply(self, changes: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self.from_matrix(self.inputs.after(self.outputs.times(self.to_matrix(changes))))

    def add_product(
        self, changes: Mapping[str, Tensor], weight: float, totals: dict[str, Tensor]
    ) -> None:
        """With `G = U Uᵀ + r` and `A = V Vᵀ + s`, `G Δ A` is `U (Uᵀ Δ A) + (r Δ V) Vᵀ + r Δ s`."""
        if not (parts := layers.in_place_parts(self.blocks, self.input_rest, changes, totals)):
            return super().add_product(changes, weight, totals)
        u, r, v = self.output_columns[0], self.output_rest.T, self.input_columns[0]
        along = torch.cat([u.T @ change for _, change, _ in parts], dim=1)
        left = torch.cat([u, r * layers.parts_times(parts, v)], dim=1)
        right = torch.cat([self.inputs.after(along[None])[0], v.T])
        for span, change, total in parts:
            total.addmm_(left, right[:, span], alpha=weight)
            total.addcmul_(change * self.input_rest[:, span], r, value=weight)
        return None

    def _times_factors(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        return self.outputs.times(left[None])[0], self.inputs.after(right[None])[0]

    def diagonal(self) -> dict[str, Tensor]:
        outputs, inputs = self.outputs.diagonal(), self.inputs.diagonal()
        return self.from_matrix(outputs[..., None] * inputs[..., None, :])

    def check(self) -> None:
        groups, outputs = self.output_rest.shape
        inputs = sum(block.columns for block in self.blocks)
        factors = [self.outputs, self.inputs, self._own_sum or self.inputs]
        if not (
            all(block.outputs_first[0] == groups * outputs for block in self.blocks)
            and (self.sum_columns is None) == (self.sum_rest is None)
            and (self.merged_rank is None or _is_count(self.merged_rank))
            and all(
                factor.columns.shape[:-1] == factor.rest.shape == (groups, width)
                and all(part.is_floating_point() for part in factor)
                for factor, width in zip(factors, (outputs, inputs, inputs), strict=True)
            )
        ):
            raise ExtensionError(f"the factors of {self._first!r} do not fit its shape")
        output, *others = (factor.diagonal() for factor in factors)
        largest = output.amax(1) * others[0].amax(1)
        if not (all(map(all_finite, [largest, output, *others])) and math.isfinite(self.sum_scale)):
            raise NotFiniteError(f"the curvature of {self._first!r} holds NaN or infinity")
        if self.sum_scale < 0 or any((factor.rest < 0).any() for factor in factors):
            raise ExtensionError(f"the curvature of {self._first!r} is negative")

    def scaled(self, factor: float) -> Self:
        return self._with(output=self.outputs.scaled(factor))

    def decayed(self, decay: float) -> Self:
        return replace(self.scaled(decay), sum_scale=self.sum_scale * decay)

    def absorb(self, newer: Self) -> Self | None:
        """The product with the partial traces of the sum, truncated to `merged_rank` columns."""
        rank = self.merged_rank
        if rank is None or not self._same_layer(newer):
            return None
        outputs, inputs = one_product([(term.outputs, term.inputs) for term in (self, newer)])
        total = Factor.sum([self._input_sum(), newer._input_sum()])
        return replace(newer, sum_scale=1.0)._with(
            output=outputs.reduced(rank), input=inputs.reduced(rank), sum=total.reduced(rank)
        )

    def fitted(self, weights: Mapping[str, Tensor]) -> Self:
        term = self.moved(weights[self._first])
        shapes = {name: tuple(weights[name].shape) for name in self.shapes}
        if shapes == self.shapes:
            return term
        blocks = layers.blocks_of(shapes, self.transposed)
        outputs, width, columns = layers.growth(self.blocks, blocks, self.groups)
        grown = term.outputs.padded(slice(self.output_rest.shape[1]), outputs)
        term = replace(term._with(output=grown), shapes=shapes)
        return term._with_inputs(lambda factor: factor.padded(columns, width))

    def without(self, names: Collection[str]) -> Self:
        kept = layers.columns_without(self.blocks, names)
        shapes = {name: shape for name, shape in self.shapes.items() if name not in names}
        return replace(self, shapes=shapes)._with_inputs(lambda factor: factor.rows(kept))

    def shrunk(self, amount: float) -> Self:
        """`G ← (1 − amount) · G + amount · (tr G / n) · I`."""
        mean = self.outputs.diagonal().mean(1, keepdim=True)
        columns, rest = self.outputs.scaled(1 - amount)
        return self._with(output=Factor(columns, rest + amount * mean))

    @classmethod
    def preconditioner(cls, terms: Sequence[Self]) -> Precondition:
        """Multiplies each layer's gradient by `(I + S / damping)⁻¹`, by Woodbury's identity."""
        return layer_preconditioner(terms, _inverses)

    @classmethod
    def solver(cls, terms: Sequence[Self], damping: float) -> Solve:
        """Divides by the sum's diagonal in the eigenbases of its partial traces."""
        solve = sum_solver([(term.outputs, term.inputs) for term in terms], damping)
        return lambda b: terms[0].from_matrix(solve(terms[0].to_matrix(b)))


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _inverses(blocks: Blocks, terms: Sequence[LowRank]) -> Inverses:
    width = sum(block.columns for block in blocks)
    parts = [(term._input_sum().rows(shared_columns(term.blocks, blocks)), term) for term in terms]
    total = Factor.sum([s.padded(shared_columns(blocks, t.blocks), width) for s, t in parts])
    return total.damped_inverse
