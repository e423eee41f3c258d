"""Workers on this machine: the sweep's own process, or several others."""

import multiprocessing
import os
import signal
import threading
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, wait

from limpet.lab.records import Record
from limpet.lab.settings import Settings
from limpet.lab.sweeps.jobs import Failure, Progress, RunContext, attempt


class ThisProcess:
    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._waiting: list[Settings] = []

    def has_room(self) -> bool:
        return not self._waiting

    def start(self, settings: Settings) -> None:
        self._waiting.append(settings)

    def collect(self, progress: Progress) -> list[tuple[Settings, Record | Failure]]:
        settings = self._waiting.pop()
        return [(settings, attempt(settings, self._context, 0, partial(progress, settings)))]

    def close(self) -> None:
        pass


class Processes:
    """Unlike in `ProcessPoolExecutor`, a process that dies takes only its own run with it."""

    def __init__(self, context: RunContext, count: int) -> None:
        self._context, self._count = context, count
        self._children: dict[int, _Child] = {}
        self._busy: dict[int, Settings] = {}

    def has_room(self) -> bool:
        return len(self._busy) < self._count

    def start(self, settings: Settings) -> None:
        number = min(set(range(self._count)) - self._busy.keys())
        if number not in self._children or not self._children[number].process.is_alive():
            self._children[number] = _Child(self._context, number, self._count)
        self._busy[number] = settings
        with suppress(ConnectionError):  # it has just died, which `collect` will find
            self._children[number].pipe.send(settings)

    def collect(self, progress: Progress) -> list[tuple[Settings, Record | Failure]]:
        ready = wait([self._children[number].pipe for number in self._busy])
        ended = []
        for number in [each for each in self._busy if self._children[each].pipe in ready]:
            try:
                message = self._children[number].pipe.recv()
            except (EOFError, OSError):
                message = Failure(
                    f"Its process ended with the exit code {self._children.pop(number).end()}. "
                    "If memory ran out, use fewer workers."
                )
            if isinstance(message, float):
                progress(self._busy[number], message)
            else:
                ended.append((self._busy.pop(number), message))
        return ended

    def close(self) -> None:
        for child in self._children.values():
            child.end(timeout=0)


class _Child:
    def __init__(self, context: RunContext, number: int, count: int) -> None:
        spawn = multiprocessing.get_context("spawn")  # neither CUDA nor OpenMP survives a fork
        self.pipe, child_end = spawn.Pipe()
        self.process = spawn.Process(target=_serve, args=(child_end, context, number, count))
        self.process.start()
        child_end.close()

    def end(self, timeout: float = 5) -> int | None:
        self.process.join(timeout)
        self.process.kill()
        self.process.join()
        self.pipe.close()
        return self.process.exitcode


def _serve(pipe: Connection, context: RunContext, number: int, count: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the sweep, which then ends us
    threading.Thread(target=_end_with_the_sweep, daemon=True).start()
    import torch

    # Equal shares, so that a run's result does not depend on which worker takes it.
    torch.set_num_threads(max(1, torch.get_num_threads() // count))
    with suppress(EOFError, ConnectionError):
        while True:
            pipe.send(attempt(pipe.recv(), context, number, pipe.send))


def _end_with_the_sweep() -> None:
    if (sweep := multiprocessing.parent_process()) is not None:
        sweep.join()
        os._exit(1)
