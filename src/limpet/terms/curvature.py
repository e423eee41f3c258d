"""One task's curvature, as an estimator returns it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from limpet.terms.base import Term
from limpet.terms.diagonal import Diagonal


@dataclass(frozen=True)
class Curvature:
    """The sum of some terms. Parameters that the outputs never used are in none.

    Args:
        terms: Of any structures. Several may share a weight.
        summary: A description of what was measured, such as the number of examples.
        treatments: How each parameter was measured. By default, its term's tag.

    Example:
        >>> Curvature.of_diagonals({"weight": torch.ones(2, 3)}, "given").trace()
        6.0
    """

    terms: Sequence[Term]
    summary: str = "measured"
    treatments: Mapping[str, str] = field(default_factory=dict)

    @staticmethod
    def of_diagonals(
        diagonals: Mapping[str, Tensor],
        summary: str = "measured",
        treatments: Mapping[str, str] | None = None,
    ) -> "Curvature":
        """A `Diagonal` term for each parameter."""
        terms = [Diagonal.of(name, values) for name, values in diagonals.items()]
        return Curvature(terms, summary, treatments or {})

    @property
    def names(self) -> list[str]:
        """The parameters that some term holds."""
        return list(dict.fromkeys(name for term in self.terms for name in term.shapes))

    def diagonal(self) -> dict[str, Tensor]:
        """The diagonal of the sum, by parameter name."""
        total: dict[str, Tensor] = {}
        for term in self.terms:
            for name, values in term.diagonal().items():
                total[name] = values + total[name] if name in total else values.contiguous()
        return total

    def trace(self) -> float:
        """The sum of that diagonal."""
        diagonals = (values for term in self.terms for values in term.diagonal().values())
        return math.fsum(float(values.contiguous().sum()) for values in diagonals)

    def scaled(self, scale: float) -> "Curvature":
        """With every term multiplied by a number."""
        return replace(self, terms=[term.scaled(scale) for term in self.terms])
