"""Eigenvectors of second moments, in which rounding error counts as zero."""

import torch
from torch import Tensor


def precise(values: Tensor) -> Tensor:
    """In float64, and so on the CPU if the device has none."""
    return (values.cpu() if values.is_mps else values).double()


def spectrum(matrix: Tensor, rounding: float | None = None) -> tuple[Tensor, Tensor]:
    """Ascending eigenvalues and their vectors in float64. Those that are only rounding are zero.

    A tiny damping would otherwise suppress directions that no old task uses. Rounding each entry by
    ε moves the eigenvalue of v by at most ε |v|ᵀ |S| |v|. By default, ε is that of the dtype.
    """
    rounding = torch.finfo(matrix.dtype).eps if rounding is None else rounding
    wide = precise(matrix)
    values, vectors = torch.linalg.eigh(wide)
    spread = (vectors.abs() * (wide.abs() @ vectors.abs())).sum(-2)
    solver = values[..., -1:] * torch.finfo(torch.float64).eps
    return values.where(values > 2 * (spread * rounding + solver), 0), vectors


def inverse_root(values: Tensor) -> Tensor:
    """`1 / √values`, and zero for zero."""
    return values.rsqrt().where(values > 0, 0)
