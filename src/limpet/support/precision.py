"""Sums and state are at least float32, whatever the model computes in."""

import torch
from torch import Tensor


def wide_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(wide_dtype(tensor))


def agreement_tolerance(dtype: torch.dtype) -> float:
    """The relative gap that two orders of the same arithmetic may leave, TensorFloat included."""
    return {torch.float64: 1e-6, torch.float32: 1e-2}.get(dtype, 1e-1)
