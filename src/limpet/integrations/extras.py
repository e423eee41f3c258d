"""Naming the extra that an integration needs."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def from_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This integration needs the package {error.name!r}. Install limpet with its extra "
            f'`{extra}`, as in `pip install ".[{extra}]"` from a checkout.',
            name=error.name,
        ) from error
