"""CIFAR-10 (Krizhevsky), in its binary version. The Python version is a pickle, and is not read."""

import gzip
import tarfile
import zlib
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray

from limpet.lab.data.dataset import Dataset
from limpet.lab.data.files import damaged, download, find

URL = "https://www.cs.toronto.edu/~kriz/"
ARCHIVE = "cifar-10-binary.tar.gz"
SHA256 = "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
BATCHES = [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]
IMAGES_PER_BATCH = 10_000
_ROW_BYTES = 1 + 3 * 32 * 32  # a label, then the image
_FOLDERS = ["cifar-10-batches-bin", "."]

# Of the training images, by channel.
_MEAN = np.array([125.3, 123.0, 113.9], np.float32).reshape(3, 1, 1)
_DEVIATION = np.array([63.0, 62.1, 66.7], np.float32).reshape(3, 1, 1)


def load_cifar10(data_dir: Path | None) -> Dataset:
    if data_dir is None:
        batches = _read_archive(download(URL + ARCHIVE, SHA256, "CIFAR-10"))
    elif (found := find(data_dir, _FOLDERS, [BATCHES[0], ARCHIVE])).name == ARCHIVE:
        batches = _read_archive(found)
    else:
        batches = [_read_file(find(data_dir, _FOLDERS, [name])) for name in BATCHES]
    train, test = np.concatenate(batches[:-1]), batches[-1]
    return Dataset(
        train[:, 1:].reshape(-1, 3, 32, 32),
        train[:, 0],
        test[:, 1:].reshape(-1, 3, 32, 32),
        test[:, 0],
        classes=10,
        centre=_MEAN,
        scale=_DEVIATION,
    )


def _read_file(path: Path) -> NDArray[np.uint8]:
    _check_size(path.stat().st_size, str(path))
    return _rows(path.read_bytes(), str(path))


def _read_archive(path: Path) -> list[NDArray[np.uint8]]:
    """Straight into memory: nothing is unpacked, so no name in the archive reaches the disk."""
    batches = {}
    try:
        with gzip.open(path) as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
            for member in archive:
                name = PurePosixPath(member.name).name
                if name in BATCHES and member.isfile() and (file := archive.extractfile(member)):
                    _check_size(member.size, f"{name} in {path}")
                    batches[name] = _rows(file.read(), f"{name} in {path}")
            while stream.read(2**20):  # gzip checks its checksum only at the very end
                pass
    except (tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise damaged(path, f"it can't be unpacked ({error})") from error
    if missing := [name for name in BATCHES if name not in batches]:
        raise damaged(path, f"it lacks {', '.join(missing)}")
    return [batches[name] for name in BATCHES]


def _check_size(size: int, source: str) -> None:
    expected = IMAGES_PER_BATCH * _ROW_BYTES
    if size != expected:
        raise damaged(source, f"it has {size:,} bytes, where a CIFAR-10 batch has {expected:,}")


def _rows(content: bytes, source: str) -> NDArray[np.uint8]:
    rows = np.frombuffer(content, np.uint8).reshape(-1, _ROW_BYTES)
    if rows[:, 0].max() > 9:
        raise damaged(source, f"it holds the label {rows[:, 0].max()}, outside 0 to 9")
    return rows
