"""NumPy's `.npz` archives. Nothing in one is ever unpickled."""

import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

from numpy.lib import format as npy
from numpy.typing import NDArray

from limpet.errors import UnreadableError

MAX_BYTES = 8 * 2**30
# Between them, zipfile and NumPy's header parser report a broken file in all these ways.
_UNREADABLE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    OSError,
    RuntimeError,
    SyntaxError,
    TokenError,
    TypeError,
    ValueError,
)


class Archive(Mapping[str, NDArray[Any]]):
    """The arrays by name. Only those that are asked for are read."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            with zipfile.ZipFile(path) as archive:
                members = [name for name in archive.namelist() if name.endswith(".npy")]
        except _UNREADABLE as error:
            raise UnreadableError(
                f"it can't be opened as an .npz archive ({error}). Unpack it if it is packed."
            ) from error
        if not members:
            raise UnreadableError("it is an archive with no NumPy arrays. Unpack one of images.")
        self._names = [member.removesuffix(".npy") for member in members]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, name: str) -> NDArray[Any]:
        try:
            with zipfile.ZipFile(self._path) as archive, archive.open(f"{name}.npy") as stream:
                problem = _header_problem(stream, archive.getinfo(f"{name}.npy").file_size)
                if problem is None:
                    stream.seek(0)
                    return npy.read_array(stream, allow_pickle=False)
        except MemoryError:
            problem = "does not fit in memory. Save fewer examples, or a narrower type"
        except _UNREADABLE as error:
            problem = f"is damaged ({error}). Save the file again"
        raise UnreadableError(f"its array {name!r} {problem}.")


def _header_problem(stream: IO[bytes], member_bytes: int) -> str | None:
    """Why the array can't be read, from its header alone and before memory is allocated."""
    is_first_version = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    if dtype.hasobject:
        return (
            "holds Python objects, which are never unpickled. Save numbers or plain strings, "
            "such as labels.astype(str)"
        )
    claimed, held = math.prod(shape) * dtype.itemsize, member_bytes - stream.tell()
    if claimed > MAX_BYTES:
        return f"claims {claimed:,} bytes, past the limit of {MAX_BYTES:,}. Save fewer examples"
    if claimed != held or dtype.itemsize == 0:
        return f"is damaged: it claims {claimed:,} bytes and holds {held:,}. Save the file again"
    return None
