"""A weight minus its anchor: dense, or as two low-rank factors whose product is never formed."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Thin:
    """The tensor `(left @ right).view(shape)`, where `left` has a row for each of its first axis.

    Example:
        >>> Thin(torch.ones(3, 1), torch.ones(1, 2), (3, 2)).dense().shape
        torch.Size([3, 2])
    """

    left: Tensor
    right: Tensor
    shape: tuple[int, ...]

    @staticmethod
    def sum(parts: "Sequence[Thin]") -> "Thin":
        """Their sum, whose rank is the sum of theirs."""
        if len(parts) == 1:
            return parts[0]
        left = torch.cat([part.left for part in parts], dim=1)
        return Thin(left, torch.cat([part.right for part in parts]), parts[0].shape)

    def __mul__(self, factor: float) -> "Thin":
        return Thin(self.left * factor, self.right, self.shape)

    def dense(self) -> Tensor:
        """The product as a dense tensor."""
        return (self.left @ self.right).view(self.shape)

    def add_to(self, values: Tensor) -> Tensor:
        """Add the product to a tensor in place."""
        if values.ndim == 2:
            return values.addmm_(self.left, self.right)
        return values.add_(self.dense())


Change = Tensor | Thin


def dense(change: Change) -> Tensor:
    return change.dense() if isinstance(change, Thin) else change


def inner(first: Change, second: Change) -> Tensor:
    """The sum of their entries' products."""
    if isinstance(first, Thin) and isinstance(second, Thin):
        return ((first.left.T @ second.left) * (first.right @ second.right.T)).sum()
    first, second = dense(first), dense(second)
    if first.is_contiguous() and second.is_contiguous():
        return first.view(-1).dot(second.view(-1))
    return (first * second).sum()


def through_factors(gradient: Change, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `left` and `right`, from that of their product."""
    if isinstance(gradient, Thin):
        return gradient.left @ (gradient.right @ right.T), (left.T @ gradient.left) @ gradient.right
    matrix = gradient.flatten(1)
    return matrix @ right.T, left.T @ matrix
