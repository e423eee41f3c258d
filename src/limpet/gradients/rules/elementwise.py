"""Operands broadcast over the batch: biases, gains, position tables, class tokens, slopes."""

from abc import abstractmethod
from functools import cached_property

import torch
from torch import Tensor

from limpet.gradients.graph import Node
from limpet.gradients.rules.base import Site


class Shift(Site):
    """The rows are the axes that the operand is broadcast along, and its gradient is Σ δ."""

    name = "bias"

    def __init__(self, node: Node, slot: int) -> None:
        super().__init__(node, slot)
        missing = len(self.output_shape) - len(self.operand_shape)
        aligned = (1,) * missing + self.operand_shape
        self.row_axes = tuple(axis for axis, size in enumerate(aligned) if size == 1)
        self._broadcast = all(a in (1, b) for a, b in zip(aligned, self.output_shape, strict=True))

    @property
    def applies(self) -> bool:
        # addmm scales its bias by beta, and add its second operand by alpha.
        scales = (getattr(self.node, f"_saved_{scale}", 1) for scale in ("alpha", "beta"))
        return self._broadcast and all(scale == 1 for scale in scales)

    def rows(self, delta: Tensor) -> Tensor:
        rows_first = delta.movedim(self.row_axes, tuple(range(len(self.row_axes))))
        return rows_first.reshape(self.row_count, -1)

    def gradients(self, prepared: Tensor | None, delta: Tensor) -> Tensor:
        terms = delta if prepared is None else delta * prepared
        return terms.sum(1).view(len(delta), *self.operand_shape)


class _Weighted(Shift):
    """The gradient is Σ δ · (the output's derivative with respect to the operand)."""

    name = "elementwise"

    @abstractmethod
    def _derivative(self) -> Tensor: ...

    @cached_property
    def inputs(self) -> Tensor:
        device = self.node._input_metadata[0].device  # a Python number is saved on the CPU
        return self.rows(self._derivative().to(device).expand(self.output_shape))


class Gain(_Weighted):
    def _derivative(self) -> Tensor:
        return self._saved("self" if self.slot else "other")


class Divisor(_Weighted):
    def _derivative(self) -> Tensor:
        return -self._saved("self") / self._saved("other").square()


class Subtrahend(_Weighted):
    def _derivative(self) -> Tensor:
        return torch.tensor(-1.0)


class Slope(_Weighted):
    def _derivative(self) -> Tensor:
        return self._saved("self").clamp_max(0)


class Choice(_Weighted):
    """Either branch of `where`, as when a table of position biases is masked for each example."""

    def _derivative(self) -> Tensor:
        condition = self._saved("condition")
        return 1 - condition if self.slot else condition


class Unmasked(_Weighted):
    def _derivative(self) -> Tensor:
        return 1 - self._saved("mask")
