"""Writing a file whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from limpet.errors import FileError, MissingFileError


@contextmanager
def replacing(path: Path, failure: str) -> Iterator[Path]:
    """A file to write beside `path`, which then takes its place. An old one stays whole until then.

    `failure` is the message if that fails, with `{path}` and `{cause}` to fill in.
    """
    target = path.resolve()
    partial = target.parent / f".limpet-{uuid.uuid4().hex}.partial"
    try:
        partial.touch()
        mode = partial.stat().st_mode  # the user's default, which a writer may narrow
        yield partial
        partial.chmod(mode)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        message = failure.format(path=path, cause=error.strerror or error)
        raise _file_error(type(error))(message) from error
    finally:
        with suppress(OSError):
            partial.unlink()


@cache
def _file_error(cause: type[OSError]) -> type[FileError]:
    """Ours, and of the cause's class too: callers catch `PermissionError` and the like."""
    for known in (FileError, MissingFileError):
        if issubclass(known, cause):
            return known
    # A class made here cannot be found by name, so between processes it travels as a FileError.
    members = {"__reduce__": lambda error: (FileError, error.args)}
    return type(FileError.__name__, (FileError, cause), members)
