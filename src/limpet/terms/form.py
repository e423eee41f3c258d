"""The arithmetic that a structure of curvature must define."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields
from math import prod
from typing import Any, Self

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class QuadraticForm(ABC):
    """A positive semidefinite matrix C on the weights that `shapes` names."""

    shapes: dict[str, tuple[int, ...]]

    @abstractmethod
    def multiply(self, changes: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """`C Δ` by name, in differentiable operations."""

    @abstractmethod
    def diagonal(self) -> dict[str, Tensor]:
        """The diagonal of C, in the shape of each weight."""

    @abstractmethod
    def scaled(self, factor: float) -> Self:
        """The term of `factor · C`."""

    def flatten(self, values: Mapping[str, Tensor]) -> Tensor:
        """One vector from a tensor for each weight."""
        return torch.cat([values[name].flatten() for name in self.shapes])

    def unflatten(self, vector: Tensor) -> dict[str, Tensor]:
        """The inverse of `flatten`."""
        pieces = vector.split([prod(shape) for shape in self.shapes.values()])
        return {n: p.view(s) for (n, s), p in zip(self.shapes.items(), pieces, strict=True)}

    @property
    def _first(self) -> str:
        return next(iter(self.shapes))

    def _fields(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name != "shapes"}
