"""One run of a sweep, as any worker carries it out."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from limpet.errors import LimpetError
from limpet.lab.benchmarks.own_data import OwnData
from limpet.lab.records import Record
from limpet.lab.runs.running import run
from limpet.lab.settings import Settings
from limpet.lab.user_code.importing import importing_from

Progress = Callable[[Settings, float], None]
"""Called with the fraction of a run that is done."""


class Failure(NamedTuple):
    error: str
    traceback: str = ""


@dataclass(frozen=True)
class RunContext:
    """What a run needs besides its settings."""

    data: OwnData | None
    data_dir: Path | None
    code_folder: Path | None
    device: str
    checkpoint_of: Callable[[Settings], Path] | None = None


class Workers(Protocol):
    def has_room(self) -> bool: ...

    def start(self, settings: Settings) -> None: ...

    def collect(self, progress: Progress) -> list[tuple[Settings, Record | Failure]]:
        """Wait for a message from a worker, and return the runs that have ended, if any have."""

    def close(self) -> None:
        """Cancel the runs that are under way."""


def attempt(
    settings: Settings,
    context: RunContext,
    worker: int = 0,
    progress: Callable[[float], None] | None = None,
) -> Record | Failure:
    from limpet.lab.runs.devices import device_of_worker  # imports torch

    try:
        with importing_from(context.code_folder if settings.names_own_code else None):
            return run(
                settings,
                data=context.data,
                data_dir=context.data_dir,
                device=device_of_worker(context.device, worker),
                progress=progress,
                checkpoint=context.checkpoint_of(settings) if context.checkpoint_of else None,
            )
    except Exception as error:  # whatever ends one run must not end the others
        is_ours = isinstance(error, LimpetError | ValueError | OSError)
        message = str(error) if is_ours else f"{type(error).__name__}: {error}"
        return Failure(message, traceback.format_exc())
