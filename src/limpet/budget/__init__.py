"""A limit on forgetting, kept by feedback on a penalty's strength."""

from limpet.budget.keeper import Budget, Measurement

__all__ = ["Budget", "Measurement"]
