"""A run that blows up."""

from collections.abc import Iterable

from torch import Tensor


class Diverged(Exception):
    """Ends a run early. It becomes the record's status, and never reaches the caller."""


def require_finite(tensors: Iterable[Tensor], what: str) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise Diverged(f"The {what} are no longer finite.")
