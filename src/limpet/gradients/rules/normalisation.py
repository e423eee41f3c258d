"""The scales of layer, RMS, batch and group norm: an example's gradient is Σ δ · x̂."""

import math
from functools import cached_property

from torch import Tensor
from torch.nn import functional as F

from limpet.gradients.graph import Node
from limpet.gradients.rules.base import Site

_VECTORS = 32  # over fewer channels, last in memory, torch sums slowly


class ChannelBias(Site):
    """A bias for each channel of (rows, channels, ...), after a convolution or a normalisation."""

    name = "bias"

    @property
    def applies(self) -> bool:
        return self.operand_shape == self.output_shape[1:2]

    def gradients(self, prepared: Tensor | None, delta: Tensor) -> Tensor:
        terms = delta if prepared is None else delta * prepared
        if terms.is_cpu and terms.ndim > 4 and terms.stride(2) == 1 and terms.shape[2] < _VECTORS:
            terms = terms.movedim(2, -1).sum(2).movedim(-1, 2)  # whole rows fill the registers
        return terms.sum((1, *range(3, terms.ndim)))


class BatchNormScale(ChannelBias):
    name = "normalisation"

    @property
    def applies(self) -> bool:
        return super().applies and not self.node._saved_training

    @cached_property
    def inputs(self) -> Tensor:
        """Not normalised: the statistics are constants, and are applied to the sums instead."""
        epsilon = getattr(self.node, "_saved_eps", None)
        epsilon = self.node._saved_epsilon if epsilon is None else epsilon  # on a GPU
        self._mean = self._saved("running_mean")
        self._scale = (self._saved("running_var") + epsilon).rsqrt()
        return self._saved("input")

    @property
    def prepared_size(self) -> int:
        return 4 * math.prod(self.output_shape[1:])  # so that a piece's products stay in the cache

    def gradients(self, prepared: Tensor | None, delta: Tensor) -> Tensor:
        products, sums = super().gradients(prepared, delta), super().gradients(None, delta)
        return products.addcmul_(sums, self._mean, value=-1).mul_(self._scale)


class GroupNormScale(ChannelBias):
    name = "normalisation"

    @cached_property
    def inputs(self) -> Tensor:
        inputs = self._saved("input")
        groups = inputs.reshape(len(inputs), self.node._saved_group, -1)
        normalised = F.layer_norm(groups, groups.shape[-1:], eps=self.node._saved_eps)
        return normalised.view(inputs.shape)


class LayerNormBias(Site):
    name = "bias"

    def __init__(self, node: Node, slot: int) -> None:
        super().__init__(node, slot)
        self.row_axes = tuple(range(len(self.output_shape) - len(self.operand_shape)))

    def rows(self, delta: Tensor) -> Tensor:
        return delta.reshape(-1, *self.operand_shape)

    def gradients(self, prepared: Tensor | None, delta: Tensor) -> Tensor:
        return (delta if prepared is None else delta * prepared).sum(1)


class LayerNormScale(LayerNormBias):
    name = "normalisation"

    @cached_property
    def inputs(self) -> Tensor:
        return self.rows((self._saved("input") - self._saved("result1")) * self._saved("result2"))


class RMSNormScale(LayerNormBias):
    """The fused form. Where RMS norm is made of plain operations, the elementwise rule has it."""

    name = "normalisation"

    @cached_property
    def inputs(self) -> Tensor:
        return self.rows(self._saved("input") * self._saved("result1"))
