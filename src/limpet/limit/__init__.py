"""A limit on the drift of each kind of input, kept by feedback on Lagrange multipliers."""

from limpet.limit.budget import Budget, Measurement
from limpet.limit.drift_limit import DriftLimit
from limpet.limit.keep import Keep

__all__ = ["Budget", "DriftLimit", "Keep", "Measurement"]
