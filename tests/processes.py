"""Running a function in two gloo processes on this machine."""

import os
from datetime import timedelta

import torch
from torch import distributed, multiprocessing

PROCESSES = 2


def _serve(rank, port, function, folder):
    os.environ |= {"GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", "lo")}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    os.environ |= dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
    os.environ |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(PROCESSES))
    os.chdir(folder)
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    store = distributed.TCPStore("127.0.0.1", port)
    distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=PROCESSES, timeout=timedelta(seconds=120)
    )
    torch.save(function(rank), f"{rank}.pt")
    distributed.barrier()
    distributed.destroy_process_group()


def in_two_processes(function, folder):
    """What `function(rank)` returns in each. It must be importable."""
    store = distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    multiprocessing.spawn(_serve, (store.port, function, folder), nprocs=PROCESSES)
    return [torch.load(folder / f"{rank}.pt") for rank in range(PROCESSES)]
