"""What surrounds a command for language models: its streams, its log and its exit status."""

import json
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from limpet.cli.output import LOG_FILE, Output
from limpet.errors import LimpetError, MissingPackageError, OverLimitError

if TYPE_CHECKING:
    from limpet import Report

OVER_LIMIT, BAD_INPUT, FAILED = 1, 2, 3
_LONGEST_SILENCE_SECONDS = 30
_PACKAGES = ("transformers", "accelerate", "peft", "ijson", "pyarrow")

log = logging.getLogger("limpet")


@dataclass
class Job:
    """A command writes its files into `output.files`, if `is_main`, and sets `report`."""

    output: Output
    is_main: bool
    processes: int
    report: "Report | None" = None


@contextmanager
def running(
    command: str,
    out: Path | None,
    *,
    inputs: Sequence[str | None],
    as_json: bool,
    resume: bool = False,
) -> Iterator[Job]:
    """Runs the block, publishes `out`, prints the report and exits.

    `inputs` are the models that were named, in whose folders `out` may not lie.
    """
    rank, processes = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    job = Job(Output((out or Path()).expanduser()), rank == 0, processes)
    try:
        with ExitStack() as stack:
            require("transformers", *_PACKAGES)
            stack.enter_context(_stdout_to_stderr())
            if job.is_main:
                handlers: list[logging.Handler] = [logging.StreamHandler(sys.stderr)]
                if out is not None:
                    stack.enter_context(job.output.claimed(inputs, resume=resume))
                    handlers.append(logging.FileHandler(job.output.folder / LOG_FILE, "a", "utf-8"))
                stack.enter_context(_logging_to(handlers))
            log.info("Starting limpet %s", command)
            yield job
            if job.is_main and out is not None:
                log.info("Writing the result to %s", out)
    except (LimpetError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        raise typer.Exit(OVER_LIMIT if isinstance(error, OverLimitError) else BAD_INPUT) from error
    except typer.BadParameter:
        raise
    except Exception as error:  # Python's own status, 1, would read as a kind over its limit
        traceback.print_exc()
        raise typer.Exit(FAILED) from error
    if job.report is None or not job.is_main:
        return
    print(job.report, file=sys.stderr if as_json else sys.stdout)
    if as_json:
        print(json.dumps(job.report.to_dict()))
    if not job.report.within_limit:
        raise typer.Exit(OVER_LIMIT)


def require(extra: str, *packages: str) -> None:
    for package in packages:
        if find_spec(package) is None:
            raise MissingPackageError(
                f"This command needs the package {package!r}. Install limpet with its extra "
                f'`{extra}`, as in `pip install ".[{extra}]"` from a checkout.'
            )


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """By file descriptor too, for compiled libraries such as Gloo print."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


@contextmanager
def _logging_to(handlers: list[logging.Handler]) -> Iterator[None]:
    heartbeat = _Heartbeat()
    with ExitStack() as stack:
        stack.callback(log.setLevel, log.level)
        log.setLevel(logging.INFO)
        for handler in (*handlers, heartbeat):
            handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
            log.addHandler(handler)
            stack.callback(handler.close)
            stack.callback(log.removeHandler, handler)
        yield


class _Heartbeat(logging.Handler):
    """Logs a line whenever nothing else has for a while, for a log file shows no progress bars."""

    def __init__(self) -> None:
        super().__init__()
        self._last, self._stop = time.monotonic(), threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        self._last = time.monotonic()

    def close(self) -> None:
        self._stop.set()
        super().close()

    def _watch(self) -> None:
        while not self._stop.wait(_LONGEST_SILENCE_SECONDS / 10):
            if time.monotonic() - self._last > _LONGEST_SILENCE_SECONDS:
                log.info("Still working")
