"""The device that a run asks for."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from limpet.errors import BadValueError, UnsupportedError

AUTOMATIC = "auto"


def device_of_worker(wanted: str, worker: int) -> str:
    """Workers take the listed devices in turn. `cuda` lists every GPU, and so does `auto`."""
    names = [name.strip() for name in wanted.lower().split(",")]
    if names in ([AUTOMATIC], ["cuda"]):
        gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        names = gpus or (["cpu"] if names == [AUTOMATIC] else names)
    return names[worker % len(names)]


def usable_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    # Torch reports a backend that it was built without in all three ways.
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise BadValueError(
            f"The device {name!r} can't be used ({cause}). Choose cpu, or an accelerator that "
            "this machine and this build of torch have, such as cuda:0."
        ) from error
    return device


@contextmanager
def explaining_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # On a CPU, torch tells this failure from others only by its words.
        if not isinstance(error, torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        raise UnsupportedError(
            "The run does not fit in memory. Choose a smaller network, batch_size or "
            "curvature_batch_size."
        ) from error
