"""Peak memory, which only a fresh process can tell."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch


def fresh_processes() -> ProcessPoolExecutor:
    """Runs each job in a process of its own."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)


def peak_bytes(device: torch.device | None = None) -> int:
    """Of this Linux process so far, or of its GPU. `getrusage` would count its parent's peak."""
    if device is not None and device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])
