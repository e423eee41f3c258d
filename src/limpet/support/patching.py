"""Replacing an attribute for a while."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Afterwards the owner has its own attribute again, or inherits it as before."""
    own = [vars(owner)[name]] if name in vars(owner) else []
    setattr(owner, name, value)
    try:
        yield
    finally:
        if own:
            setattr(owner, name, *own)
        else:
            delattr(owner, name)
