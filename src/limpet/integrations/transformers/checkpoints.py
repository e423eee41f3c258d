"""The files that limpet adds to a `Trainer`'s checkpoint."""

from pathlib import Path
from typing import Any

from limpet.distributed.processes import Processes
from limpet.extend import is_sharded
from limpet.integrations.protection import Checkpoint, Protection
from limpet.support import headers

PENALTY_FILE = "penalty.safetensors"
LIMIT_FILE = "limit.safetensors"
_RELEASED_LIMIT_FILE = "budget.safetensors"  # of version 0.2, with the old examples in it


def write(protection: Protection, folder: Path, *, writes: bool) -> None:
    """Every process calls it, for the state may be sharded. Only some of them `writes`."""
    penalty, limit = protection.penalty, protection.limit
    if writes:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _RELEASED_LIMIT_FILE).unlink(missing_ok=True)
    if penalty is not None and (writes or is_sharded(penalty.model)):
        penalty.save(folder / PENALTY_FILE)
    if limit is not None:
        state = limit.state_dict()
        if writes:
            headers.write(state, folder / LIMIT_FILE)


def read(folder: Path, group: Any) -> Checkpoint:
    """Every process reads a file that any of them finds, or else all raise."""
    processes = Processes(group)

    def found(*names: str) -> Path | None:
        files = (folder / name for name in names)
        return next((file for file in files if any(processes.gather(file.exists()))), None)

    penalty_file, limit_file = found(PENALTY_FILE), found(LIMIT_FILE, _RELEASED_LIMIT_FILE)
    with processes.all_or_none():
        return Checkpoint(
            f"The checkpoint {folder}",
            None if penalty_file is None else lambda penalty: penalty.load(penalty_file),
            None if limit_file is None else headers.read(limit_file),
        )
