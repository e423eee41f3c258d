"""The IDX format of MNIST and its relatives."""

import gzip
import math
import struct
import zlib
from io import BufferedIOBase
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from limpet.lab.data.files import damaged

MAX_BYTES = 2**30
_UNSIGNED_BYTES = b"\x00\x00\x08"
_GZIP = b"\x1f\x8b"


def read_idx(path: Path, dimensions: int) -> NDArray[np.uint8]:
    """An array of bytes. The content, not the name, tells whether the file is gzipped."""
    with path.open("rb") as file:
        if not file.peek(2).startswith(_GZIP):
            return _read_array(file, path, dimensions)
        try:
            return _read_array(gzip.GzipFile(fileobj=file), path, dimensions)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise damaged(path, f"it can't be unzipped ({error})") from error


def _read_array(stream: BufferedIOBase, path: Path, dimensions: int) -> NDArray[np.uint8]:
    header = stream.read(4 + 4 * dimensions)
    if len(header) < 4 + 4 * dimensions or header[:4] != _UNSIGNED_BYTES + bytes([dimensions]):
        raise damaged(path, f"it starts with {header!r}, not as a {dimensions}-axis IDX file does")
    shape = struct.unpack(f">{dimensions}I", header[4:])
    size = math.prod(shape)
    if not 0 < size <= MAX_BYTES:
        raise damaged(path, f"its header claims {size:,} bytes, outside 1 to {MAX_BYTES:,}")
    # In pieces, so that memory follows what the file holds and not what it claims.
    content = bytearray()
    while len(content) <= size and (piece := stream.read(2**20)):
        content += piece
    if len(content) != size:
        held = "more" if len(content) > size else f"only {len(content):,}"
        raise damaged(path, f"its header claims {size:,} bytes, but it holds {held}")
    return np.frombuffer(content, np.uint8).reshape(shape)
