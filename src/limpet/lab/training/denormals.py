"""Computing with denormal numbers flushed to zero.

The moments of a dead unit decay into the denormal range, where many CPUs are several times slower.
The switch belongs to a thread, and OpenMP's workers copy it only when they start. A fresh thread
gets fresh workers: all of them flush, and the caller's own are left as they were.
"""

from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from threading import Event
from typing import TypeVar

import torch

Result = TypeVar("Result")


def without_denormals(work: Callable[[Callable[[], None]], Result]) -> Result:
    """Return `work(check_cancelled)`. It must call that often, to end after a Ctrl-C."""
    cancelled = Event()

    def check_cancelled() -> None:
        if cancelled.is_set():
            raise CancelledError

    with ThreadPoolExecutor(1, initializer=torch.set_flush_denormal, initargs=(True,)) as thread:
        job = thread.submit(work, check_cancelled)
        try:
            return job.result()
        finally:
            cancelled.set()
            # A second Ctrl-C should land here: one during the join aborts Python at exit.
            wait([job])
