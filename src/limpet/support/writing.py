"""Writing files atomically."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from limpet.errors import FileError, MissingFileError

# No write pauses for this long, so an older partial file is from a killed process.
_ABANDONED_AFTER_SECONDS = 3600
_FAILURE = (
    "Could not write {path} ({cause}). Free some space, or choose a folder that can be written, "
    "and start again. What was written before is kept."
)


@contextmanager
def replacing(path: Path, failure: str = _FAILURE, *, make_folder: bool = False) -> Iterator[Path]:
    """A temporary file beside `path`, which replaces it when the block succeeds.

    `failure` is the message if that fails, with `{path}` and `{cause}` to fill in.
    """
    target = path.resolve()
    partial = target.parent / f".limpet-{uuid.uuid4().hex}.partial"
    try:
        if make_folder:
            target.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(target.parent)
        partial.touch()
        mode = partial.stat().st_mode  # the user's default, which a writer may narrow
        yield partial
        partial.chmod(mode)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        message = failure.format(path=path, cause=error.strerror or error)
        cause: type = type(error)
        raise _file_error(cause)(message) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_atomically(path: Path, content: bytes) -> None:
    """Write the bytes, and make the folder if need be."""

    def write() -> None:
        with replacing(path, make_folder=True) as partial, partial.open("rb+") as file:
            file.write(content)

    try:
        write()
    except MissingFileError:  # another process has just called `remove_partials`
        write()


def remove_partials(folder: Path) -> None:
    """Clear up after killed processes, in a folder that only `write_atomically` writes to."""
    for partial in folder.glob(".*.partial"):
        with suppress(OSError):
            partial.unlink()


def _remove_abandoned(folder: Path) -> None:
    for partial in folder.glob(".limpet-*.partial"):
        with suppress(OSError):
            if time.time() - partial.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                partial.unlink()


@cache
def _file_error(cause: type[OSError]) -> type[FileError]:
    """A `FileError` of the cause's class too: callers catch `PermissionError` and the like."""
    for known in (FileError, MissingFileError):
        if issubclass(known, cause):
            return known
    # A class made here cannot be found by name, so it is pickled as a FileError.
    members = {"__reduce__": lambda error: (FileError, error.args)}
    return type(FileError.__name__, (FileError, cause), members)
