"""Checking and reshaping plain tensors."""

import ctypes
from collections.abc import Callable

import torch
from torch import Tensor

from limpet.errors import UnsupportedError


def all_finite(tensor: Tensor) -> bool:
    """One pass and no allocation: the extremes are NaN or infinite if any value is."""
    return tensor.numel() == 0 or bool(torch.stack(tensor.aminmax()).isfinite().all())


def raw_bytes(tensor: Tensor) -> memoryview:
    """For a hash, without NumPy. A contiguous tensor on the CPU is not copied."""
    values = tensor.detach().to_dense().cpu().contiguous()
    # A subclass that only wraps other tensors has the address 0, and a storage that raises.
    address = values.untyped_storage().data_ptr() + int(values.storage_offset()) * values.itemsize
    buffer = (ctypes.c_char * values.nbytes).from_address(address)
    buffer.owner = values  # type: ignore[attr-defined]
    return memoryview(buffer)


def saved_for_backward(tensor: Tensor) -> Callable[[], Tensor]:
    """For a pack hook, with the check for in-place writes that autograd skips under hooks."""
    saved, version = tensor.detach(), tensor._version

    def unpack() -> Tensor:
        if saved._version != version:
            raise UnsupportedError(
                "The model overwrites in place a tensor that the backward pass needs. Replace the "
                "in-place operation, such as `x += layer(x)`."
            )
        return saved

    return unpack


def corner(shape: tuple[int, ...]) -> tuple[slice, ...]:
    """The index of the leading block of this shape in a larger tensor."""
    return tuple(map(slice, shape))


def pad_to(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The values in the leading block of zeros of a larger shape."""
    if values.shape == shape:
        return values
    padded = values.new_zeros(shape)
    padded[corner(values.shape)] = values
    return padded


def laid_out_like(weight: Tensor, values: Tensor) -> Tensor:
    """On the weight's device, at least float32, and with its strides: kernels are faster."""
    dtype = torch.promote_types(weight.dtype, torch.float32)
    like = torch.empty_like(weight, dtype=dtype)
    same = (values.device, values.dtype, values.stride()) == (like.device, dtype, like.stride())
    return values if same else like.copy_(values)
