"""Running a function in several gloo processes on this machine."""

import os
from datetime import timedelta

import torch
from torch import distributed, multiprocessing


def _serve(rank, count, port, function, folder):
    os.environ |= {"GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", "lo")}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    os.environ |= dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
    os.environ |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(count))
    os.chdir(folder)
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    store = distributed.TCPStore("127.0.0.1", port)
    distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=count, timeout=timedelta(seconds=120)
    )
    torch.save(function(rank), f"{rank}.pt")
    distributed.barrier()
    distributed.destroy_process_group()


def in_processes(count, function, folder, *, imports=()):
    """What `function(rank)` returns in each. It must be importable.

    The modules in `imports` are loaded once for all processes.
    """
    store = distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    multiprocessing.set_forkserver_preload(["torch", *imports])
    arguments = (count, store.port, function, folder)
    multiprocessing.start_processes(_serve, arguments, count, start_method="forkserver")
    return [torch.load(folder / f"{rank}.pt") for rank in range(count)]


def in_two_processes(function, folder):
    return in_processes(2, function, folder)
