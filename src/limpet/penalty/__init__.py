"""The sum of the finished tasks' quadratics, and its state."""

from limpet.penalty.penalty import Penalty

__all__ = ["Penalty"]
