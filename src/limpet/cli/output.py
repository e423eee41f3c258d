"""The folder of `--out`, which gets a result whole or not at all."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from limpet.errors import BadValueError

LOG_FILE = "limpet.log"
_COMPLETE = "complete"


class Output:
    """Until the result is whole, the folder holds only the log and `work`, which then goes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.work = folder / ".limpet-unfinished"
        self.files = self.work / "result"
        self.checkpoints = self.work / "checkpoints"

    def mark_complete(self, step: int) -> None:
        """Earlier checkpoints go only now, so that a kill always leaves one."""
        newest = self.checkpoints / f"checkpoint-{step}"
        (newest / _COMPLETE).touch()
        for folder in set(self.checkpoints.glob("checkpoint-*")) - {newest}:
            shutil.rmtree(folder)

    def last_checkpoint(self) -> Path | None:
        """A checkpoint that was being written when the run was killed does not count."""
        complete = [mark.parent for mark in self.checkpoints.glob(f"checkpoint-*/{_COMPLETE}")]
        return max(complete, key=lambda folder: int(folder.name.partition("-")[2]), default=None)

    @contextmanager
    def claimed(self, inputs: Sequence[str | None], *, resume: bool) -> Iterator[None]:
        """Locks the folder. An error leaves it as it was found, unless it has trained weights."""
        self._require_free(inputs)
        existed = self.folder.exists()
        self.work.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.work / "lock").acquire(timeout=0)
        except Timeout:
            raise BadValueError(
                f"Another run is writing to {self.folder}. Choose another --out."
            ) from None
        with lock:
            if self.last_checkpoint() and not resume:
                raise BadValueError(
                    f"{self.folder} holds an unfinished run of `limpet finetune`. Go on with it by "
                    "--resume, delete the folder, or choose another --out."
                )
            shutil.rmtree(self.files, ignore_errors=True)
            self.files.mkdir()
            try:
                yield
            except BaseException:
                if not any(self.checkpoints.glob("*")):
                    shutil.rmtree(self.work, ignore_errors=True)
                    (self.folder / LOG_FILE).unlink(missing_ok=True)
                    if not existed and not any(self.folder.iterdir()):
                        self.folder.rmdir()
                raise
            # No library loads a folder without its config, so that comes last.
            for file in sorted(self.files.iterdir(), key=lambda f: f.name.endswith("config.json")):
                file.replace(self.folder / file.name)
        shutil.rmtree(self.work)

    def _require_free(self, inputs: Sequence[str | None]) -> None:
        for model in filter(None, inputs):
            if self.folder.resolve().is_relative_to(Path(model).expanduser().resolve()):
                raise BadValueError(
                    f"--out {self.folder} lies in the folder of the model {model}, which is never "
                    "changed. Choose a folder outside it."
                )
        if self.folder.is_file():
            raise BadValueError(f"--out {self.folder} is a file. Name a new or empty folder.")
        held = {file.name for file in self.folder.glob("*")} - {self.work.name, LOG_FILE}
        # `report.json` and the rest may be there already if a kill came while they were moved.
        if held and not (self.last_checkpoint() and any(self.files.glob("*"))):
            raise BadValueError(
                f"{self.folder} already holds a result or other files, which are never "
                "overwritten. Choose a new or empty folder for --out."
            )
