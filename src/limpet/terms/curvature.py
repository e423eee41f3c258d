"""One task's curvature, as an estimator returns it."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Block:
    """A parameter as columns of its layer's matrix, which is (groups, outputs, inputs)."""

    name: str
    shape: tuple[int, ...]
    transposed: bool = False
    """The parameter is stored as (inputs, outputs), as in Hugging Face's Conv1D."""

    @property
    def outputs_first(self) -> tuple[int, ...]:
        return self.shape[::-1] if self.transposed else self.shape

    @property
    def columns(self) -> int:
        return math.prod(self.outputs_first[1:])

    def to_columns(self, values: Tensor, groups: int) -> Tensor:
        return (values.T if self.transposed else values).reshape(groups, -1, self.columns)

    def from_columns(self, columns: Tensor) -> Tensor:
        values = columns.reshape(self.outputs_first)
        return values.T if self.transposed else values


def split_matrix(blocks: tuple[Block, ...], matrix: Tensor) -> dict[str, Tensor]:
    """A layer's matrix as one tensor for each parameter."""
    pieces = matrix.split([block.columns for block in blocks], dim=-1)
    return {b.name: b.from_columns(piece) for b, piece in zip(blocks, pieces, strict=True)}


def kronecker_diagonal(output_factor: Tensor, input_factor: Tensor) -> Tensor:
    """The diagonal of G ⊗ A, in the shape of the layer's matrix."""
    return (
        output_factor.diagonal(0, -2, -1)[..., None]
        * input_factor.diagonal(0, -2, -1)[..., None, :]
    )


@dataclass(frozen=True)
class Factors:
    """A layer's curvature G ⊗ A, with one pair of factors for each group of a convolution."""

    blocks: tuple[Block, ...]
    output_factor: Tensor
    input_factor: Tensor


@dataclass(frozen=True)
class Curvature:
    """The sum of a diagonal and some Kronecker-factored layers."""

    diagonals: dict[str, Tensor]
    """Parameters that the outputs never used are left out."""
    treatments: dict[str, str]
    """How each parameter was measured, in words."""
    summary: str
    """What was measured, in words, such as the number of examples."""
    layers: list[Factors] = field(default_factory=list)

    def diagonal(self) -> dict[str, Tensor]:
        total = dict(self.diagonals)
        for layer in self.layers:
            matrix = kronecker_diagonal(layer.output_factor, layer.input_factor)
            for name, values in split_matrix(layer.blocks, matrix).items():
                total[name] = values + total[name] if name in total else values.contiguous()
        return total

    def trace(self) -> float:
        return math.fsum(float(values.sum()) for values in self.diagonal().values())

    def scaled(self, scale: float) -> "Curvature":
        return replace(
            self,
            diagonals={name: values * scale for name, values in self.diagonals.items()},
            layers=[
                replace(layer, output_factor=layer.output_factor * scale) for layer in self.layers
            ],
        )


def all_finite(tensor: Tensor) -> bool:
    """One pass and no allocation: the extremes are NaN or infinite if any value is."""
    return tensor.numel() == 0 or bool(torch.stack(tensor.aminmax()).isfinite().all())
