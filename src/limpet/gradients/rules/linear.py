"""Matrix products: linear layers on vectors and sequences, and Hugging Face's Conv1D."""

from functools import cached_property

from torch import Tensor

from limpet.gradients.graph import operation
from limpet.gradients.rules.base import Product


class Linear(Product):
    """For `a @ W`, an example's gradient is Σ a δᵀ over its rows."""

    name = "linear"

    @property
    def applies(self) -> bool:
        return getattr(self.node, "_saved_alpha", 1) == 1

    @cached_property
    def inputs(self) -> Tensor:
        return self._saved("mat1" if operation(self.node) == "Addmm" else "self")

    def gradients(self, prepared: Tensor | None, delta: Tensor) -> Tensor:
        assert prepared is not None
        return (delta.mT @ prepared).mT  # laid out in memory as nn.Linear's weight is

    def input_vectors(self, inputs: Tensor) -> Tensor:
        return inputs.unsqueeze(1)

    def output_vectors(self, delta: Tensor) -> Tensor:
        return delta.unsqueeze(1)
