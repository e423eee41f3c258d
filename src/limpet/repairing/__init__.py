"""Bringing a model that was tuned by any means back within a limit on drift."""

from limpet.repairing.procedure import repair

__all__ = ["repair"]
