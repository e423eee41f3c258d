"""Finding and replacing the tensors inside a batch, whatever holds them."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from copy import copy as shallow_copy
from dataclasses import fields, is_dataclass
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from limpet.support.precision import wide_dtype

_DEEPEST_OBJECT = 3
_SHARED = (nn.Module, type, FunctionType, ModuleType)


def is_column(value: Any) -> bool:
    """A list of strings or numbers, such as the file names that a data loader collates."""
    return (
        isinstance(value, list | tuple)
        and len(value) > 0
        and all(isinstance(item, str | int | float) for item in value)
    )


def is_sequence(value: Any) -> bool:
    """A list or tuple of a batch's parts."""
    is_leaf = isinstance(value, PackedSequence) or is_column(value)
    return isinstance(value, list | tuple) and not is_leaf


def parts(batch: Any) -> Iterator[Any]:
    """The batch, and all that is nested in its tuples, lists and mappings."""
    yield batch
    if isinstance(batch, Mapping) or is_sequence(batch):
        for value in batch.values() if isinstance(batch, Mapping) else batch:
            yield from parts(value)


def leaves(batch: Any) -> list[Any]:
    return [part for part in parts(batch) if not (isinstance(part, Mapping) or is_sequence(part))]


def map_leaves(change: Callable[[Any], Any], batch: Any) -> Any:
    if isinstance(batch, Mapping):
        changed = {key: map_leaves(change, value) for key, value in batch.items()}
        if not isinstance(batch, MutableMapping):
            return changed
        same_type = shallow_copy(batch)
        for key, value in changed.items():
            same_type[key] = value
        return same_type
    if is_sequence(batch):
        values = [map_leaves(change, value) for value in batch]
        kind: Any = type(batch)
        return kind(*values) if hasattr(batch, "_fields") else kind(values)
    return change(batch)


def map_tensors(change: Callable[[Tensor], Tensor], batch: Any, depth: int = 0) -> Any:
    """Also inside objects, which are copied since models assign to them, as in `graph.x = h`."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return change(leaf)
        if isinstance(leaf, PackedSequence):  # its batch sizes must stay on the CPU
            orders = map_tensors(change, (leaf.sorted_indices, leaf.unsorted_indices))
            return PackedSequence(change(leaf.data), leaf.batch_sizes, *orders)
        if isinstance(leaf, _SHARED) or depth == _DEEPEST_OBJECT:
            return leaf
        if hasattr(type(leaf), "stores") and hasattr(type(leaf), "apply"):  # PyTorch Geometric's
            return shallow_copy(leaf).apply(change)
        filled = {name: value for name, value in _attributes(leaf) if tensors(value, depth + 1)}
        changed = shallow_copy(leaf) if filled else leaf
        for name, value in filled.items():
            object.__setattr__(changed, name, map_tensors(change, value, depth + 1))
        return changed

    return map_leaves(visit, batch)


def _attributes(value: Any) -> list[tuple[str, Any]]:
    if is_dataclass(value) and not hasattr(value, "__dict__"):
        return [(field.name, getattr(value, field.name, None)) for field in fields(value)]
    return list(getattr(value, "__dict__", {}).items())


def tensors(batch: Any, depth: int = 0) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    for leaf in leaves(batch):
        map_tensors(note, leaf, depth)
    return found


def to_device(batch: Any, device: torch.device, *, copy: bool, widened: bool) -> Any:
    """The batch on a device, in tensors that autograd can save, and at least float32 if asked."""

    def move(tensor: Tensor) -> Tensor:
        dtype = wide_dtype(tensor) if widened and tensor.is_floating_point() else tensor.dtype
        return tensor.detach().to(device, dtype, copy=copy or tensor.is_inference())

    return map_tensors(move, batch)
