"""The processes that share a task's data, and what they exchange."""

import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from limpet.errors import BadTypeError, MismatchError, ProcessError

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# A process's status is one of these, or else a request.
_READY, _FAILED = -1, -2
_REPORTED = "_limpet_reported"
_SERVING: dict[Any, Callable[[dict[int, int]], None]] = {}
PATIENCE = 60.0
"""The seconds that the first process waits for the others to make the same call."""


class Processes:
    """Every process must make the same calls in the same order. A single one sends nothing.

    Each exchange starts with a status that says whether the sender has failed, so that an error
    in one process reaches the others wherever they wait next.
    """

    def __init__(self, group: Any = None) -> None:
        is_group = distributed.is_available() and isinstance(group, distributed.ProcessGroup)
        if group is not None and not is_group:
            raise BadTypeError(
                "`group` must be a process group that this process belongs to, such as "
                f"torch.distributed.group.WORLD, but got {group!r}."
            )
        self._group = group
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()
        self._in_sync = True
        self._failure: ProcessError | None = None

    @property
    def first(self) -> int | None:
        """The first one's global rank, if there is a group."""
        return None if self._group is None else distributed.get_global_rank(self._group, 0)

    @contextmanager
    def all_or_none(self) -> Iterator[None]:
        """The block succeeds in every process, or raises in every one."""
        try:
            yield
        except Exception as error:
            if self.size > 1 and self._in_sync and not hasattr(error, _REPORTED):
                self._round(_FAILED, _described(error))
                setattr(error, _REPORTED, True)  # for such a block around this one
            raise
        self.agree()

    def agree(self) -> None:
        """Wait for the others, and raise if one has failed."""
        while self.size > 1 and not self._round(_READY):
            pass

    @contextmanager
    def serving(self, serve: Callable[[dict[int, int]], None]) -> Iterator[None]:
        """At each request or wait, all processes call `serve` with the requests by global rank."""
        _SERVING[self._group] = serve
        try:
            yield
        finally:
            del _SERVING[self._group]

    def request(self, request: int) -> None:
        """The one call that the others need not make too."""
        self._round(request)

    def require_all(self, call: str) -> None:
        """Raise, and do not hang, if the first process alone has made a call that needs all."""
        if self.size == 1:
            return
        store, key = self._group.get_group_store(), "limpet/calls/{}".format
        number, deadline = store.add(key(self.rank), 1), time.monotonic() + PATIENCE
        for rank in range(1, self.size) if self.rank == 0 else ():
            while store.add(key(rank), 0) < number:
                if time.monotonic() > deadline:
                    store.add(key(self.rank), -1)
                    raise ProcessError(
                        f"Process 0 has waited {PATIENCE:g} seconds for process {rank} to call "
                        f"`{call}`. The model is on several processes, so every process must call "
                        "it, and not only the first."
                    )
                time.sleep(0.005)

    def gather(self, value: Value) -> list[Value]:
        """Each process's small Python value, by rank."""
        if self.size == 1:
            return [value]
        self.agree()
        return self._exchange(value)

    def all_reduce(self, values: Tensor) -> Tensor:
        """All-reduce in place, for a training step: it exchanges no statuses, so it waits once."""
        if self.size > 1:
            total = values.to(self._device)
            distributed.all_reduce(total, group=self._group)
            if total is not values:
                values.copy_(total)
        return values

    def union(self, values: Mapping[Key, Value]) -> dict[Key, Value]:
        return {key: value for part in self.gather(values) for key, value in part.items()}

    def sum(self, tensors: Mapping[Key, Tensor], device: torch.device) -> dict[Key, Tensor]:
        """Sums by key, which may overwrite the tensors. A key that a process lacks counts as 0."""
        if self.size == 1:
            return dict(tensors)
        layouts = self.union({key: (t.shape, t.dtype) for key, t in tensors.items()})
        totals = {
            key: tensors[key].to(device, dtype).contiguous()
            if key in tensors
            else torch.zeros(shape, dtype=dtype, device=device)
            for key, (shape, dtype) in layouts.items()
        }
        self.agree()  # those may not have fitted in memory
        self._in_sync = False
        for total in totals.values():
            distributed.all_reduce(total, group=self._group)
        self._in_sync = True
        return {
            key: total.to(tensors[key].device) if key in tensors else total
            for key, total in totals.items()
        }

    def difference(self, values: Mapping[str, Any]) -> str | None:
        """A sentence that names the first value in which the processes differ, if there is one."""
        if self.size == 1:
            return None
        own = {k: _checksum(v) if isinstance(v, Tensor) else v for k, v in values.items()}
        first, *others = self.gather(own)
        for rank, other in enumerate(others, start=1):
            for key in first | other:
                if first.get(key) != other.get(key):
                    return f"Processes 0 and {rank} differ in {key}."
        return None

    def require_same(self, values: Mapping[str, Any], remedy: str) -> None:
        if difference := self.difference(values):
            raise MismatchError(f"{difference} {remedy}")

    @cached_property
    def _device(self) -> torch.device:
        """One that the backend works on."""
        return torch.device(distributed.distributed_c10d._get_object_coll_device(self._group))

    def _round(self, status: int, failure: str | None = None) -> bool:
        """Exchanges the statuses and serves the requests. True if all were ready."""
        if self._failure is not None:  # it was raised before, and caught
            raise self._failure
        own = [status if rank == self.rank else 0 for rank in range(self.size)]
        self._in_sync = False  # and so it stays if the connection breaks
        statuses = self.all_reduce(torch.tensor(own, device="cpu")).tolist()
        if _FAILED in statuses:
            rank = statuses.index(_FAILED)
            cause = self._exchange(failure)[rank]
            self._in_sync = False
            self._failure = ProcessError(f"Process {rank} of the group failed, with {cause}")
            setattr(self._failure, _REPORTED, True)
            if failure is None:
                raise self._failure
            return False
        requests = {rank: request for rank, request in enumerate(statuses) if request != _READY}
        if requests:
            ranks = distributed.get_process_group_ranks(self._group)
            _SERVING[self._group]({ranks[rank]: request for rank, request in requests.items()})
        self._in_sync = True
        return not requests

    def _exchange(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.size
        self._in_sync = False
        distributed.all_gather_object(values, value, group=self._group)
        self._in_sync = True
        return values


def world_group() -> Any:
    """The group of all processes, or None if `torch.distributed` is not running."""
    is_running = distributed.is_available() and distributed.is_initialized()
    return distributed.group.WORLD if is_running else None


def is_collective(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("torch.distributed")


def _described(error: Exception) -> str:
    """The message, after the name of the error's built-in base class."""
    kind = next(each for each in type(error).__mro__ if each.__module__ == "builtins")
    return f"{kind.__name__}: {error}"


def _checksum(tensor: Tensor) -> tuple[tuple[int, ...], int]:
    """A sum of bit patterns, which unlike a sum of floats does not depend on its order."""
    integer = _INTEGER_OF_SIZE[min(tensor.itemsize, 8)]
    return tuple(tensor.shape), int(tensor.detach().flatten().view(integer).sum(dtype=integer))
