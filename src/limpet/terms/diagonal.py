"""Curvature with one number for each weight."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import torch
from torch import Tensor

from limpet.errors import ExtensionError
from limpet.support.tensors import laid_out_like, pad_to
from limpet.terms.base import Term
from limpet.terms.defaults import Precondition

_DAMPINGS_KEPT = 4


@dataclass(frozen=True, eq=False)
class Diagonal(Term):
    """`C = diag(curvature)` on one parameter: a change Δ costs `Σ curvature · Δ² / 2`.

    Example:
        >>> from limpet.extend import Diagonal
        >>> term = Diagonal.of("weight", torch.tensor([1.0, 2.0]))
        >>> term.multiply({"weight": torch.tensor([3.0, 3.0])})
        {'weight': tensor([3., 6.])}

    Reference: Kirkpatrick et al., "Overcoming catastrophic forgetting in neural networks", 2017.
    """

    curvature: Tensor

    tag = "diagonal"
    elementwise = True

    @classmethod
    def of(cls, name: str, curvature: Tensor) -> Self:
        """The term on the parameter of that name, which has the curvature's shape."""
        return cls({name: tuple(curvature.shape)}, curvature)

    def multiply(self, changes: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {self._first: self.curvature * changes[self._first]}

    def add_product(
        self, changes: Mapping[str, Tensor], weight: float, totals: dict[str, Tensor]
    ) -> None:
        (name,) = self.shapes
        if name in totals:
            totals[name].addcmul_(self.curvature, changes[name], value=weight)
        else:
            zero = self.curvature.new_zeros(())
            totals[name] = torch.addcmul(zero, self.curvature, changes[name], value=weight)

    def diagonal(self) -> dict[str, Tensor]:
        return {self._first: self.curvature}

    def check(self) -> None:
        if not self.curvature.is_floating_point():
            raise ExtensionError(f"the curvature of {self._first!r} has {self.curvature.dtype}")
        super().check()

    def scaled(self, factor: float) -> Self:
        return replace(self, curvature=self.curvature * factor)

    def absorb(self, newer: Self) -> Self:
        return replace(self, curvature=self.curvature + newer.curvature)

    def fitted(self, weights: Mapping[str, Tensor]) -> Self:
        weight = weights[self._first]
        return self.of(self._first, laid_out_like(weight, pad_to(self.curvature, weight.shape)))

    @classmethod
    def preconditioner(cls, terms: Sequence[Self]) -> Precondition:
        """Divides by `1 + curvature / damping`."""
        totals: dict[str, Tensor] = {}
        for term in terms:
            name = term._first
            totals[name] = totals[name] + term.curvature if name in totals else term.curvature

        @lru_cache(maxsize=_DAMPINGS_KEPT * len(totals))
        def multiplier(name: str, damping: float) -> Tensor:
            total = totals[name]
            return (1 / (1 + total.cpu().double() / damping)).to(total)

        def apply(gradients: Mapping[str, Tensor], damping: Mapping[str, float]) -> None:
            for name in totals.keys() & gradients.keys():
                gradients[name].mul_(multiplier(name, damping[name]))

        return apply
