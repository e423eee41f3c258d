"""A line of progress for long consolidations, on terminals only."""

import sys
import time

QUIET_SECONDS = 2.0
_REDRAW_SECONDS = 0.2


class Progress:
    """Counts examples, and draws nothing until the work has proved to be long."""

    def __init__(self, shown: bool = True, activity: str = "") -> None:
        self._title = f"limpet: {activity}," if activity else "limpet:"
        self._stream = sys.stderr
        self._on_terminal = shown and self._stream is not None and self._stream.isatty()
        self._started = time.monotonic()
        self._next_draw = self._started + QUIET_SECONDS
        self._width = 0
        self._examples = 0
        self._place = ""

    def start_batch(self, number: int, total: int | None) -> None:
        self._place = f"batch {number:,}" + (f" of {total:,}" if total else "")

    def advance(self, examples: int = 0) -> None:
        self._examples += examples
        if self._on_terminal and (now := time.monotonic()) >= self._next_draw:
            self._next_draw = now + _REDRAW_SECONDS
            seconds = now - self._started
            self._draw(f"{self._title} {self._place}, {self._examples:,} examples, {seconds:.0f} s")

    def close(self) -> None:
        if self._width:
            self._draw("")

    def _draw(self, line: str) -> None:
        self._stream.write(f"\r{line.ljust(self._width)}\r")
        self._stream.flush()
        self._width = len(line)
