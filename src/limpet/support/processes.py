"""The processes that share a task's data, and what they exchange."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from limpet.errors import BadTypeError, MismatchError, ProcessError

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Processes:
    """Every process must make the same calls in the same order. One alone exchanges nothing.

    Each exchange starts with a word on whether the sender has failed, so that an error in one
    process reaches the others wherever they wait next.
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
        self._listening = True

    @contextmanager
    def all_or_none(self) -> Iterator[None]:
        """The block succeeds in every process, or raises in every one."""
        try:
            yield
        except Exception as error:
            if self.size > 1 and self._listening:
                self._exchange(f"{type(error).__name__}: {error}", None)
            raise
        self.gather(None)

    def gather(self, value: Value) -> list[Value]:
        """Each process's small Python value, by rank."""
        if self.size == 1:
            return [value]
        messages = self._exchange(None, value)
        for rank, (failure, _) in enumerate(messages):
            if failure is not None:
                self._listening = False
                raise ProcessError(f"Process {rank} of the group failed, with {failure}")
        return [value for _, value in messages]

    def union(self, values: Mapping[Key, Value]) -> dict[Key, Value]:
        return {key: value for part in self.gather(values) for key, value in part.items()}

    def sum(self, tensors: Mapping[Key, Tensor], device: torch.device) -> dict[Key, Tensor]:
        """Sums by key, which may overwrite the tensors. A key that a process lacks counts as 0."""
        if self.size == 1:
            return dict(tensors)
        outlines = self.union({key: (t.shape, t.dtype) for key, t in tensors.items()})
        totals = {
            key: tensors[key].to(device, dtype).contiguous()
            if key in tensors
            else torch.zeros(shape, dtype=dtype, device=device)
            for key, (shape, dtype) in outlines.items()
        }
        self.gather(None)  # those may not have fitted in memory
        self._listening = False
        for total in totals.values():
            distributed.all_reduce(total, group=self._group)
        self._listening = True
        return {
            key: total.to(tensors[key].device) if key in tensors else total
            for key, total in totals.items()
        }

    def require_same(self, values: Mapping[str, Any], remedy: str) -> None:
        if self.size == 1:
            return
        own = {k: _checksum(v) if isinstance(v, Tensor) else v for k, v in values.items()}
        first, *others = self.gather(own)
        for rank, other in enumerate(others, start=1):
            for key in first | other:
                if first.get(key) != other.get(key):
                    raise MismatchError(f"Processes 0 and {rank} differ in {key}. {remedy}")

    def _exchange(self, failure: str | None, value: Any) -> list[Any]:
        messages: list[Any] = [None] * self.size
        self._listening = False  # and so it stays if the connection breaks
        distributed.all_gather_object(messages, (failure, value), group=self._group)
        self._listening = True
        return messages


def _checksum(tensor: Tensor) -> tuple[tuple[int, ...], int]:
    """A sum of bit patterns, which unlike a sum of floats does not depend on its order."""
    integer = _INTEGER_OF_SIZE[min(tensor.itemsize, 8)]
    return tuple(tensor.shape), int(tensor.detach().flatten().view(integer).sum(dtype=integer))
