"""The sum of the finished tasks' quadratics, and its state."""

from limpet.penalty.penalty import Penalty, anchor_values, unit_value

__all__ = ["Penalty", "anchor_values", "unit_value"]
