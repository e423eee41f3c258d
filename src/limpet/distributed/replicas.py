"""Data parallelism: the wrappers around a model, and the processes that hold copies of it."""

import gc
from collections.abc import Iterable

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from limpet.distributed.processes import Processes


def is_parallel_wrapper(module: nn.Module) -> bool:
    is_engine = type(module).__name__ == "DeepSpeedEngine"
    return is_engine or isinstance(module, DataParallel | DistributedDataParallel)


def replicas_of(model: nn.Module) -> Processes:
    """The processes of the `DistributedDataParallel` that trains the model, or this one alone.

    It talks to no other process. A model has no link to its wrapper, so this searches all objects:
    call it once, when training has begun, and keep the result.
    """
    if not (distributed.is_available() and distributed.is_initialized()):
        return Processes()
    gc.collect()  # or a discarded wrapper would be found in some processes only
    parameters = set(model.parameters())
    for each in gc.get_objects():
        is_wrapper = issubclass(type(each), DistributedDataParallel)
        if is_wrapper and not parameters.isdisjoint(each.parameters()):
            return Processes(each.process_group)
    return Processes()


def average_gradients(parameters: Iterable[Tensor], processes: Processes) -> None:
    """Replace each `.grad` by its mean over the processes. One that a process lacks counts as 0."""
    listed = list(parameters)
    own = {place: p.grad.to_dense() for place, p in enumerate(listed) if p.grad is not None}
    with torch.no_grad():
        for place, total in processes.sum(own, listed[0].device).items():
            listed[place].grad = total.div_(processes.size).to(listed[place].device)


def broadcast_weights(model: nn.Module, processes: Processes) -> None:
    """Give every replica the first one's weights and buffers, as DistributedDataParallel does."""
    if processes.size == 1:
        return
    tensors = [*model.parameters(), *model.buffers()]
    # Sharded and quantised weights are of subclasses, and are left alone.
    plain = [t for t in tensors if type(t) in (Tensor, nn.Parameter) and t.is_floating_point()]
    first, *others = processes.gather([float(t.detach().sum(dtype=torch.float32)) for t in plain])
    for place, tensor in enumerate(plain):
        if any(other[place] != first[place] for other in others):
            own = tensor.detach().clone() if processes.rank == 0 else torch.zeros_like(tensor)
            tensor.detach().copy_(processes.all_reduce(own))
