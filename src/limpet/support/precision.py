"""Sums and state are at least float32, whatever the model computes in."""

from collections.abc import Iterable
from contextlib import ExitStack

import torch
from torch import Tensor
from torch.amp.autocast_mode import is_autocast_available


def wide_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(wide_dtype(tensor))


def agreement_tolerance(dtype: torch.dtype) -> float:
    """The relative error between two orders of the same arithmetic, TensorFloat included."""
    return {torch.float64: 1e-6, torch.float32: 1e-2}.get(dtype, 1e-1)


def autocast_off(device_types: Iterable[str]) -> ExitStack:
    stack = ExitStack()
    for kind in device_types:
        if is_autocast_available(kind) and torch.is_autocast_enabled(kind):
            stack.enter_context(torch.autocast(kind, enabled=False))
    return stack
