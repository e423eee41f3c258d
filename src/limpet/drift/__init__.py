"""How far a model's predictions have moved from those that it once made."""

from limpet.drift.meter import Drift

__all__ = ["Drift"]
