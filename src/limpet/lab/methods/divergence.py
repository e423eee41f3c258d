"""Detecting that a run has diverged."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from limpet.errors import NotFiniteError

if TYPE_CHECKING:
    from torch import Tensor


def require_finite(tensors: Iterable[Tensor], what: str) -> None:
    """The error ends the run and becomes its record's status. It never reaches the caller."""
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise NotFiniteError(f"The {what} are no longer finite.")
