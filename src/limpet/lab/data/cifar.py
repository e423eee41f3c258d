"""CIFAR-10 and CIFAR-100 (Krizhevsky), in their binary versions. The Python ones are pickles."""

import gzip
import tarfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray

from limpet.lab.data.dataset import Dataset
from limpet.lab.data.files import damaged, download, find

URL = "https://www.cs.toronto.edu/~kriz/"
ARCHIVE = "cifar-10-binary.tar.gz"
SHA256 = "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
SHA256_100 = "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec"
BATCHES = [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]
IMAGES_PER_BATCH = 10_000
_PIXELS = 3 * 32 * 32


def load_cifar10(data_dir: Path | None) -> Dataset:
    files = _Files(10, SHA256, "cifar-10-batches-bin", dict.fromkeys(BATCHES, IMAGES_PER_BATCH), 1)
    return files.load(data_dir, mean=[125.3, 123.0, 113.9], deviation=[63.0, 62.1, 66.7])


def load_cifar100(data_dir: Path | None) -> Dataset:
    images = {"train.bin": 5 * IMAGES_PER_BATCH, "test.bin": IMAGES_PER_BATCH}
    files = _Files(100, SHA256_100, "cifar-100-binary", images, 2)
    return files.load(data_dir, mean=[129.3, 124.1, 112.4], deviation=[68.2, 65.4, 70.4])


@dataclass(frozen=True)
class _Files:
    classes: int
    sha256: str
    folder: str
    images: Mapping[str, int]
    """The number in each file. The last holds the test set."""
    label_bytes: int
    """Before each image. The last is its class; CIFAR-100 has a superclass before that."""

    def load(self, data_dir: Path | None, mean: list[float], deviation: list[float]) -> Dataset:
        archive, folders = f"cifar-{self.classes}-binary.tar.gz", [self.folder, "."]
        if data_dir is None:
            parts = self._unpack(download(URL + archive, self.sha256, f"CIFAR-{self.classes}"))
        elif (found := find(data_dir, folders, [next(iter(self.images)), archive])).name == archive:
            parts = self._unpack(found)
        else:
            parts = [self._read(find(data_dir, folders, [name])) for name in self.images]
        train, test, start = np.concatenate(parts[:-1]), parts[-1], self.label_bytes
        return Dataset(
            train[:, start:].reshape(-1, 3, 32, 32),
            train[:, start - 1],
            test[:, start:].reshape(-1, 3, 32, 32),
            test[:, start - 1],
            classes=self.classes,
            centre=np.array(mean, np.float32).reshape(3, 1, 1),
            scale=np.array(deviation, np.float32).reshape(3, 1, 1),
        )

    def _read(self, path: Path) -> NDArray[np.uint8]:
        self._check_size(path.name, path.stat().st_size, str(path))
        return self._rows(path.read_bytes(), str(path))

    def _unpack(self, path: Path) -> list[NDArray[np.uint8]]:
        """Into memory, so that no name in the archive reaches the disk."""
        parts = {}
        try:
            with gzip.open(path) as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
                for member in tar:
                    name = PurePosixPath(member.name).name
                    if (
                        name in self.images
                        and member.isfile()
                        and (file := tar.extractfile(member))
                    ):
                        self._check_size(name, member.size, f"{name} in {path}")
                        parts[name] = self._rows(file.read(), f"{name} in {path}")
                while stream.read(2**20):  # gzip checks its checksum only at the very end
                    pass
        except (tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise damaged(path, f"it can't be unpacked ({error})") from error
        if missing := [name for name in self.images if name not in parts]:
            raise damaged(path, f"it lacks {', '.join(missing)}")
        return [parts[name] for name in self.images]

    def _check_size(self, name: str, size: int, source: str) -> None:
        if size != (expected := self.images[name] * (self.label_bytes + _PIXELS)):
            finding = f"it has {size:,} bytes, where a CIFAR-{self.classes} batch has {expected:,}"
            raise damaged(source, finding)

    def _rows(self, content: bytes, source: str) -> NDArray[np.uint8]:
        rows = np.frombuffer(content, np.uint8).reshape(-1, self.label_bytes + _PIXELS)
        if (label := rows[:, self.label_bytes - 1].max()) >= self.classes:
            raise damaged(source, f"it holds the label {label}, outside 0 to {self.classes - 1}")
        return rows
