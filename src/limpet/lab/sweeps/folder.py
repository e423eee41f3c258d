"""A sweep's folder: its experiment, one record a run, and one note a failure."""

import hashlib
import json
import re
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from limpet.errors import NewerFormatError, UnreadableError
from limpet.lab.records import Record
from limpet.lab.settings import Settings
from limpet.lab.sweeps import stored
from limpet.lab.sweeps.experiment import Experiment
from limpet.lab.sweeps.jobs import Failure
from limpet.lab.sweeps.migration import is_old, with_new_digests
from limpet.support.writing import remove_partials, write_atomically

MAX_FILE_BYTES = 64 * 2**20

Decoded = TypeVar("Decoded")


class SweepFolder:
    """A record is known by the settings inside it. Its file's name is only for people."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.damaged: list[str] = []
        """Why each file that could not be read was passed over."""

    def write_experiment(self, experiment: Experiment) -> Path | None:
        """Returns where the folder's earlier experiment is kept, if that was another."""
        path = self.path / "experiment.json"
        kept = self._keep(path.read_bytes()) if self.holds_other_than(experiment) else None
        _write_json(path, stored.encode_experiment(experiment), indent=1)
        return kept

    def holds_other_than(self, experiment: Experiment) -> bool:
        try:
            return SweepFolder(self.path).read_experiment() != experiment
        except UnreadableError:
            return (self.path / "experiment.json").is_file()

    def remove_partials(self) -> None:
        for name in (".", "runs", "failures", "figures"):
            remove_partials(self.path / name)

    def read_experiment(self) -> Experiment:
        path = self.path / "experiment.json"
        if not path.is_file():
            raise UnreadableError(
                f"{self.path} holds no experiment.json. Name the folder that was given to "
                "`limpet sweep --out`."
            )
        experiment = self._read(path, stored.decode_experiment)
        if experiment is None:
            raise UnreadableError(f"{self.damaged[-1]} Start the sweep again to write it anew.")
        return experiment

    def write_record(self, settings: Settings, record: Record) -> None:
        _write_json(self._file("runs", settings), record)
        self._file("failures", settings).unlink(missing_ok=True)

    def read_records(self, experiment: Experiment | None = None) -> dict[Settings, Record]:
        digests = {} if experiment is None else experiment.migrated_digests
        return {
            with_new_digests(settings, digests) if digests and is_old(record) else settings: record
            for settings, record in self._read_all("runs", stored.decode_record)
        }

    def checkpoint_of(self, settings: Settings) -> Path:
        return self._file("runs", settings).with_suffix(".checkpoint").absolute()

    def write_failure(self, settings: Settings, failure: Failure) -> Path:
        path = self._file("failures", settings)
        _write_json(path, {"settings": settings.to_dict(), **failure._asdict()}, indent=1)
        return path

    def read_failures(self) -> dict[Settings, str]:
        return dict(
            self._read_all(
                "failures", lambda note: (stored.decode_settings(note), str(note["error"]))
            )
        )

    def _keep(self, content: bytes) -> Path:
        paths = (self.path / f"experiment-{number}.json" for number in count(1))
        path = next(each for each in paths if not each.exists() or each.read_bytes() == content)
        write_atomically(path, content)
        return path

    def _file(self, kind: str, settings: Settings) -> Path:
        digest = hashlib.sha256(json.dumps(settings.to_dict(), sort_keys=True).encode()).hexdigest()
        method = re.sub("[:+]", "-", settings.method.lower())
        name = f"{method}_{settings.strength:g}_seed{settings.seed}_{digest[:16]}"
        return self.path / kind / f"{re.sub(r'[^a-z0-9_.-]', '', name)}.json"

    def _read_all(self, kind: str, decode: Callable[[Any], Decoded]) -> list[Decoded]:
        found = (self._read(path, decode) for path in sorted((self.path / kind).glob("[!.]*.json")))
        return [each for each in found if each is not None]

    def _read(self, path: Path, decode: Callable[[Any], Decoded]) -> Decoded | None:
        try:
            if path.stat().st_size > MAX_FILE_BYTES:
                raise UnreadableError(f"past the limit of {MAX_FILE_BYTES:,} bytes")
            return decode(json.loads(path.read_bytes()))
        except NewerFormatError as sign:  # unlike a damaged file, it must not be passed over
            raise NewerFormatError(
                f"{path} {sign}, so a newer limpet wrote it. Upgrade limpet to read this folder."
            ) from None
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            cause = f"{type(error).__name__}: {error!s:.200}"
            if isinstance(error, ValidationError):
                cause = "{loc[0]}: {msg}".format(**error.errors()[0])
            self.damaged.append(f"{path.relative_to(self.path).as_posix()} is damaged ({cause}).")
            return None


def _write_json(path: Path, value: Any, indent: int | None = None) -> None:
    write_atomically(path, f"{json.dumps(value, allow_nan=False, indent=indent)}\n".encode())
