"""Counting, slicing and joining batches: tensors nested in tuples, lists and mappings."""

from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping, Sequence
from copy import copy as shallow_copy
from typing import Any

import torch
from torch import Tensor

from limpet.support.arguments import is_array
from limpet.support.precision import wide_dtype

Batch = Any


def _is_column(value: Any) -> bool:
    """A list of strings or numbers, such as the file names that a data loader collates."""
    return (
        isinstance(value, list | tuple)
        and len(value) > 0
        and all(isinstance(item, str | int | float) for item in value)
    )


def _leaves(batch: Batch) -> Iterator[Any]:
    if isinstance(batch, Mapping):
        for value in batch.values():
            yield from _leaves(value)
    elif isinstance(batch, list | tuple) and not _is_column(batch):
        for value in batch:
            yield from _leaves(value)
    else:
        yield batch


def _map_leaves(change: Callable[[Any], Any], batch: Batch) -> Batch:
    if isinstance(batch, Mapping):
        changed = {key: _map_leaves(change, value) for key, value in batch.items()}
        if not isinstance(batch, MutableMapping):
            return changed
        same_type = shallow_copy(batch)
        for key, value in changed.items():
            same_type[key] = value
        return same_type
    if isinstance(batch, list | tuple) and not _is_column(batch):
        values = [_map_leaves(change, value) for value in batch]
        kind: Any = type(batch)
        return kind(*values) if hasattr(batch, "_fields") else kind(values)
    return change(batch)


def _has_examples(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.ndim > 0


def count_examples(batch: Batch) -> int:
    """The length of the first axis, which every tensor in the batch must share."""
    leaves = list(_leaves(batch))
    sizes = {len(leaf) for leaf in leaves if _has_examples(leaf)}
    arrays = [leaf for leaf in leaves if not isinstance(leaf, Tensor) and is_array(leaf)]
    if arrays or not sizes:
        found = type((arrays or leaves or [batch])[0]).__name__
        raise TypeError(
            "A batch must be tensors with examples on the first axis, nested in tuples, lists or "
            f"mappings, but found {found}. Convert the data with torch.as_tensor and pass an "
            "iterable of batches, such as a DataLoader or [(x, y)]."
        )
    if any(tensor.layout != torch.strided for tensor in tensors(batch)):
        raise TypeError(
            "A batch holds a sparse or jagged tensor. Make it dense, so it can be sliced."
        )
    if len(sizes) > 1:
        raise ValueError(
            f"The tensors of one batch have first axes of different lengths: {sorted(sizes)}. "
            "Put examples on the first axis of each, and give the model anything that the "
            "examples share inside `forward=`."
        )
    size = sizes.pop()
    for leaf in leaves:
        if _is_column(leaf) and len(leaf) == size > 1 and not isinstance(leaf[0], str):
            raise TypeError(
                f"A batch of {size} examples holds a list of {size} numbers, which may or may not "
                "be one for each example. Make it a tensor if it is; if not, move it into "
                "`forward=`."
            )
    return size


def take(batch: Batch, examples: slice | Tensor) -> Batch:
    """Some examples of a batch: views for a slice, copies for a tensor of positions."""
    size = next(len(leaf) for leaf in _leaves(batch) if _has_examples(leaf))

    def cut(leaf: Any) -> Any:
        if _has_examples(leaf):
            return leaf[examples]
        if _is_column(leaf) and len(leaf) == size and isinstance(leaf[0], str):
            return [leaf[position] for position in torch.arange(size)[examples].tolist()]
        return leaf

    return _map_leaves(cut, batch)


def to_device(batch: Batch, device: torch.device, *, copy: bool, widened: bool) -> Batch:
    """The batch on a device, in tensors that autograd can save, and at least float32 if asked."""

    def move(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        dtype = wide_dtype(leaf) if widened and leaf.is_floating_point() else leaf.dtype
        return leaf.detach().to(device, dtype, copy=copy or leaf.is_inference())

    return _map_leaves(move, batch)


def tensors(batch: Batch) -> list[Tensor]:
    return [leaf for leaf in _leaves(batch) if isinstance(leaf, Tensor)]


def example_shapes(batch: Batch) -> Hashable:
    """The shapes and types of one example's tensors."""
    return tuple((leaf.shape[1:], leaf.dtype) for leaf in _leaves(batch) if _has_examples(leaf))


def can_join(first: Batch, second: Batch) -> bool:
    """Whether two batches differ only in their examples, and hold nothing but tensors."""

    def outline(batch: Batch) -> Batch:
        return _map_leaves(lambda leaf: (leaf.shape[1:], leaf.dtype, leaf.device), batch)

    only_tensors = all(map(_has_examples, _leaves([first, second])))
    return (
        only_tensors
        and repr(outline(first)) == repr(outline(second))  # unlike ==, repr sees the keys' order
    )


def join(batches: Sequence[Batch]) -> Batch:
    """One batch from several for which `can_join` holds."""
    columns = zip(*map(_leaves, batches), strict=True)
    return _map_leaves(lambda _: torch.cat(next(columns)), batches[0])
