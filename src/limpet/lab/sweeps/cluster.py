"""Workers on a Dask cluster. Records come back to the client, which alone writes them."""

import os
import uuid
from concurrent.futures import CancelledError
from queue import Empty, SimpleQueue
from threading import Lock
from typing import Any

from limpet.errors import ClusterError, UnsupportedError
from limpet.lab.records import Record
from limpet.lab.settings import Settings
from limpet.lab.sweeps.jobs import Failure, Progress, RunContext, attempt

# A run seeds torch's global generator, so the threads of one worker must take turns.
_ONE_RUN_AT_A_TIME = Lock()


class Cluster:
    def __init__(self, context: RunContext, address: str) -> None:
        try:
            from distributed import Client
        except ImportError as error:
            raise UnsupportedError("--cluster needs Dask: install limpet[cluster].") from error
        try:
            self._client = Client(address, set_as_default=False)
        except (OSError, ValueError) as error:
            raise ClusterError(
                f"No Dask scheduler answers at {address} ({error}). Start one with "
                "`dask scheduler`, and give the address that it prints."
            ) from error
        self._context = context
        self._submitted: dict[Any, Settings] = {}
        self._ended: SimpleQueue[Any] = SimpleQueue()

    def size(self) -> int:
        return len(self._client.nthreads())

    def has_room(self) -> bool:
        return True  # the scheduler queues runs, and sends those of a lost worker to another

    def start(self, settings: Settings) -> None:
        key = f"limpet-{uuid.uuid4().hex}"
        future = self._client.submit(_attempt_in_turn, settings, self._context, key=key)
        self._submitted[future] = settings
        future.add_done_callback(self._ended.put)

    def collect(self, progress: Progress) -> list[tuple[Settings, Record | Failure]]:
        try:
            future = self._ended.get(timeout=1)
        except Empty:
            return []
        try:
            result = future.result()
        except CancelledError as error:
            raise ClusterError(
                "The Dask scheduler was lost. Finished runs are kept: start the sweep again once "
                "it is back."
            ) from error
        except Exception as error:  # it killed several workers, or they can't import limpet
            result = Failure(f"The cluster could not run it. {type(error).__name__}: {error}")
        return [(self._submitted.pop(future), result)]

    def close(self) -> None:
        self._client.close()


def _attempt_in_turn(settings: Settings, context: RunContext) -> Record | Failure:
    import torch

    with _ONE_RUN_AT_A_TIME:
        # Dask's nanny sets MKL_NUM_THREADS to 1, and torch takes that over OMP_NUM_THREADS.
        wanted = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        if wanted.isdecimal() and int(wanted) > torch.get_num_threads():
            torch.set_num_threads(int(wanted))
        return attempt(settings, context)
