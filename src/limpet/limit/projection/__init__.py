"""Undoing what a change of the weights does to old inputs, but not what it does to new ones."""

from limpet.limit.projection.changes import adapter_origins, base_origins
from limpet.limit.projection.path import Projection

__all__ = ["Projection", "adapter_origins", "base_origins"]
