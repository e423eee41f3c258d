"""Running a sharded model on unsharded weights, however many passes each process makes.

FSDP's own gathers need every process in the same layer at the same time, and use the dtype of its
mixed-precision policy. Here a process requests a unit when it needs one, and the others serve it at
their next request, or wherever they wait.
"""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import call

import torch
from torch import Tensor, nn

from limpet.distributed.fsdp import Sharding, Unit, local, refuse_other_sharding, sharded_parameters
from limpet.distributed.processes import Processes
from limpet.support.tensors import saved_for_backward

GATHER_CHOICES = ["auto", "model", "units"]


@contextmanager
def whole_weights(model: nn.Module) -> Iterator[None]:
    """Lets each process of a sharded model run it as often as it likes, or not at all.

    Every process enters the block, and if one fails in it, all raise. The weights are those that
    train, whatever the mixed-precision policy, and no gradient reaches them. They are all gathered
    if they fit, and else a unit at a time. A model that is not sharded is left as it is.

    Example:
        >>> from limpet.extend import whole_weights
        >>> model = torch.nn.Linear(4, 3)
        >>> with whole_weights(model), torch.no_grad():
        ...     outputs = [model(x) for x in torch.randn(5, 4)]
    """
    sharding = Sharding.of(model)
    if sharding is None or sharding.units[0].is_replaced:
        yield
        return
    processes = Processes(sharding.group)
    with sharded_parameters(model), processes.all_or_none():
        refuse_other_sharding(model)
        size = sum(p.numel() * p.dtype.itemsize for u in sharding.units for p in u.parameters)
        fits = size <= free_memory(sharding, processes) / 2
        with gathered(sharding, processes, sharding.units if fits else ()):
            yield


@contextmanager
def gathered(
    sharding: Sharding, processes: Processes, kept: Collection[Unit]
) -> Iterator[dict[Tensor, Tensor]]:
    """Replaces each sharded parameter by a plain proxy, and maps the first to the second.

    Those of the `kept` units are gathered throughout. The others are gathered while their unit runs
    or autograd reads them, and else are NaN and take no memory.
    """
    processes.agree()
    resident = [unit for unit in sharding.units if unit in kept or unit.is_outermost]
    stream = _OnDemand(
        sharding, processes, [unit for unit in sharding.units if unit not in resident]
    )
    proxies = dict(stream.proxies)
    with ExitStack() as stack:
        for unit in resident:
            with torch.inference_mode(False):
                for parameter, values in zip(unit.parameters, _join(sharding, unit), strict=True):
                    proxies[parameter] = nn.Parameter(values, parameter.requires_grad)
            stack.enter_context(unit.replaced(proxies, lambda: None, lambda: None))
        for number, unit in enumerate(stream.units):
            hooks = partial(stream.enter, number), partial(stream.leave, number)
            stack.enter_context(unit.replaced(proxies, *hooks))
        if stream.units:
            stack.enter_context(processes.serving(stream.serve))
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(stream.pack, call))
        yield proxies
        processes.agree()  # the others may still have requests


def free_memory(sharding: Sharding, processes: Processes) -> int:
    """The free bytes of the process that has the least."""
    device = sharding.units[0].device
    if device.type == "cpu":  # half of its share of the machine, since the rest is in use
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", processes.size))
        own = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // (2 * neighbours)
    else:
        module = torch.get_device_module(device)
        cached = module.memory_reserved(device) - module.memory_allocated(device)
        own = module.mem_get_info(device)[0] + cached
    return min(processes.gather(own))


def full_factors(
    sharding: Sharding, processes: Processes, factors: Collection[Tensor]
) -> dict[Tensor, Tensor]:
    """Many small parameters unsharded, in one all-reduce."""
    totals = flat_zeros(factors)
    with torch.no_grad():
        for factor in factors:
            if (shard := sharding.shard(factor)).is_first_copy:
                shard.cut(totals[factor]).copy_(local(factor))
    sum_flat(totals, processes)
    return totals


def flat_zeros(factors: Collection[Tensor]) -> dict[Tensor, Tensor]:
    """Zeros of each one's full shape, in the widest of their dtypes and on one buffer."""
    if not factors:
        return {}
    dtype = torch.float64 if any(f.dtype == torch.float64 for f in factors) else torch.float32
    sizes = [factor.numel() for factor in factors]
    buffer = torch.zeros(sum(sizes), dtype=dtype, device=next(iter(factors)).device)
    return {f: part.view(f.shape) for f, part in zip(factors, buffer.split(sizes), strict=True)}


def sum_flat(totals: Mapping[Tensor, Tensor], processes: Processes) -> None:
    if totals:
        processes.all_reduce(next(iter(totals.values()))._base)  # type: ignore[arg-type]


def _join(sharding: Sharding, unit: Unit, to: int | None = None) -> list[Tensor]:
    parts = ((sharding.shard(parameter), local(parameter)) for parameter in unit.parameters)
    return [shard.join(part, to=to).detach().to(unit.device) for shard, part in parts]


class _OnDemand:
    """Units that are gathered on demand. Its hooks are hidden from `TorchFunctionMode`s."""

    def __init__(self, sharding: Sharding, processes: Processes, units: list[Unit]) -> None:
        self._sharding = sharding
        self._processes = processes
        self.units = units
        self.proxies: dict[Tensor, Tensor] = {}
        with torch.inference_mode(False):
            for unit in units:
                for parameter in unit.parameters:
                    absent = _absent(parameter, unit.device)
                    self.proxies[parameter] = nn.Parameter(absent, parameter.requires_grad)
        self._depths = [0] * len(units)
        self._places: dict[int, tuple[int, int]] = {}
        """The unit and the place in it of each weight that the model holds now, by its address."""
        self._latest: dict[int, list[Tensor]] = {}

    def enter(self, number: int) -> None:
        self._depths[number] += 1
        if self._depths[number] == 1:
            with torch._C.DisableTorchFunction():
                for place, values in enumerate(self._fetch(number)):
                    self.proxies[self.units[number].parameters[place]].data = values
                    self._places[values.untyped_storage().data_ptr()] = number, place

    def leave(self, number: int) -> None:
        self._depths[number] -= 1
        if self._depths[number] == 0:
            unit = self.units[number]
            with torch._C.DisableTorchFunction(), torch.inference_mode(False):
                for parameter in unit.parameters:
                    self.proxies[parameter].data = _absent(parameter, unit.device)
            self._places = {key: at for key, at in self._places.items() if at[0] != number}

    def pack(self, saved: Tensor) -> Callable[[], Tensor]:
        """Saves a weight's location in the graph, and not its values."""
        with torch._C.DisableTorchFunction():
            is_plain = saved.layout == torch.strided and saved.numel()
            at = self._places.get(saved.untyped_storage().data_ptr()) if is_plain else None
            if at is None:
                return saved_for_backward(saved)
            return partial(self._again, *at, (saved.shape, saved.stride(), saved.storage_offset()))

    def _again(self, number: int, place: int, layout: tuple[object, ...]) -> Tensor:
        with torch._C.DisableTorchFunction():
            return self._fetch(number)[place].as_strided(*layout)  # type: ignore[arg-type]

    def _fetch(self, number: int) -> list[Tensor]:
        if number not in self._latest:
            self._latest = {}
            self._processes.request(number)
        return self._latest[number]

    def serve(self, requests: Mapping[int, int]) -> None:
        """Send each process, by its global rank, the unit that it requests."""
        own = torch.distributed.get_rank()
        together = len(requests) == self._processes.size and len(set(requests.values())) == 1
        with torch.inference_mode(False):
            for rank, number in ({own: requests[own]} if together else requests).items():
                values = _join(self._sharding, self.units[number], None if together else rank)
                if rank == own:
                    self._latest = {number: values}


def _absent(parameter: Tensor, device: torch.device) -> Tensor:
    value = torch.nan if parameter.is_floating_point() else 0
    return torch.full((), value, dtype=parameter.dtype, device=device).expand(parameter.shape)
