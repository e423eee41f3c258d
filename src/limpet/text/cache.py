"""What depends only on a base model, stored between runs."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import platformdirs
from torch import Tensor

from limpet.errors import UnreadableError
from limpet.support import headers
from limpet.support.tensors import raw_bytes

MOST_BYTES = 2**31
_CHECKSUM = "limpet.checksum"
_PATTERN = "*.entry.safetensors"


def _default_folder() -> Path:
    given = os.environ.get("LIMPET_CACHE_DIR")
    return (
        Path(given).expanduser() if given else platformdirs.user_cache_path("limpet")
    ) / "models"


@dataclass(frozen=True)
class FolderCache:
    """A file for each key, of which the least recently used go first.

    It never raises: an entry that is damaged or cannot be read is a miss, and one that cannot be
    written is left out.
    """

    folder: Path = field(default_factory=_default_folder)
    most_bytes: int = MOST_BYTES

    def get(self, key: str) -> Mapping[str, Any] | None:
        path = self._path(key)
        try:
            # A copy, for the file is mapped into memory and another run may remove it.
            state = {
                k: v if isinstance(v, str) else v.clone() for k, v in headers.read(path).items()
            }
        except (OSError, UnreadableError):
            return None
        if state.pop(_CHECKSUM, None) != _checksum(key, state):
            return None
        with suppress(OSError):
            os.utime(path)
        return state

    def put(self, key: str, state: Mapping[str, Any]) -> None:
        state = _copied(state)
        if sum(v.nbytes for v in state.values() if isinstance(v, Tensor)) > self.most_bytes:
            return
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            headers.write(state | {_CHECKSUM: _checksum(key, state)}, self._path(key))
            self._evict()

    def _path(self, key: str) -> Path:
        return self.folder / _PATTERN.replace("*", hashlib.sha256(key.encode()).hexdigest()[:32])

    def _evict(self) -> None:
        entries = [(path.stat(), path) for path in self.folder.glob(_PATTERN)]
        total = 0
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
            total += status.st_size
            if total > self.most_bytes:
                path.unlink(missing_ok=True)


def _copied(state: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v if isinstance(v, str) else v.detach().cpu().clone() for k, v in state.items()}


def _checksum(key: str, state: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(key.encode())
    for name, value in sorted(state.items()):
        if isinstance(value, str):
            digest.update(repr((name, value)).encode())
        else:
            digest.update(repr((name, value.dtype, value.shape)).encode())
            digest.update(raw_bytes(value))
    return digest.hexdigest()
