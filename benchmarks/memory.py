"""Peak memory, which only a fresh process can tell."""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

import torch


def fresh_processes() -> ProcessPoolExecutor:
    """Runs each job in a process of its own."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)


def peak_bytes(device: torch.device) -> int:
    """Of this process so far, or of its GPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
