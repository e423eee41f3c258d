"""Convolutions in one to three dimensions: grouped, dilated, strided and transposed."""

import math
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from limpet.gradients.graph import Node
from limpet.gradients.rules.base import Product

# From this many places on, oneDNN's grouped convolution is faster than patches. Below, far slower.
_LARGE_MAP = 256
_STACKED_PASSES = 3  # they fill the vector registers better, but more would leave the cache
_LEAST_OUTPUTS = 32  # with fewer, a forward convolution leaves its vector registers half empty


class Convolution(Product):
    """An example's gradient is Σ δ patchᵀ over the places of the kernel.

    A transposed convolution is the same with the roles swapped: the patches are cut from δ. On a
    CPU, oneDNN is faster than a matrix product, so one convolution in which each example has groups
    of its own gives all their gradients: its backward on large maps, and its forward on small ones.
    """

    name = "convolution"

    def __init__(self, node: Node, slot: int) -> None:
        super().__init__(node, slot)
        self.groups = node._saved_groups
        self.transposed = node._saved_transposed
        self.kernel = self.operand_shape[2:]
        is_window = len(self.kernel) == 2 and math.prod(self.kernel) > 1 and not self.transposed
        is_large = math.prod(self.output_shape[2:]) >= _LARGE_MAP
        is_wide = self.groups == 1 and self.operand_shape[0] >= _LEAST_OUTPUTS
        self.is_tuned = is_window and _has_onednn(node)
        self._as_groups = self.is_tuned and is_large
        self._as_kernel = self.is_tuned and is_wide and not is_large
        self.stacks_passes = self.groups == 1 and (self._as_groups or self._as_kernel)
        if self.stacks_passes:
            self.passes_at_once = _STACKED_PASSES
        elif not (self.transposed or self._as_groups):
            self.passes_at_once = min(math.prod(self.kernel), 9)

    @property
    def applies(self) -> bool:
        return len(self.output_shape) == len(self.operand_shape)

    @cached_property
    def inputs(self) -> Tensor:
        return self._saved("input")

    @property
    def prepared_size(self) -> int:
        places = self.inputs.shape[2:] if self.transposed else self.output_shape[2:]
        return math.prod(places) * math.prod(self.operand_shape[1:]) * self.groups

    def prepare(self, inputs: Tensor) -> Tensor:
        if self._as_groups:
            return _examples_as_channels(inputs)
        if self._as_kernel:
            return self._columns(inputs)
        return inputs if self.transposed else self.input_vectors(inputs)

    def gradients(self, prepared: Tensor | None, delta: Tensor) -> Tensor:
        assert prepared is not None
        if self._as_groups:
            return self._grouped_gradients(prepared, delta)
        if self._as_kernel:
            return self._kernel_gradients(prepared, delta)
        if self.transposed:
            products = self.output_vectors(prepared).mT @ self._patches(delta, prepared.shape[3:])
        else:
            products = self.output_vectors(delta).mT @ prepared
        return products.view(len(delta), self.operand_shape[0], *self.kernel, -1).movedim(-1, 2)

    def _grouped_gradients(self, images: Tensor, delta: Tensor) -> Tensor:
        examples, others = len(delta), self.operand_shape[1:]
        weight = torch.empty(
            examples * delta.shape[2],
            *others,
            dtype=delta.dtype,
            device=delta.device,
            memory_format=torch.channels_last,
        )
        padding, stride, dilation = self._geometry
        options = stride, padding, dilation, False, [0, 0], examples * self.groups
        _, gradient, _ = torch.ops.aten.convolution_backward(
            _examples_as_channels(delta), images, weight, None, *options, [False, True, False]
        )
        return gradient.unflatten(0, (-1, self.operand_shape[0]))

    def _columns(self, images: Tensor) -> Tensor:
        """Unfolded along the width alone, as one channels-last image.

        Its shape is (1, examples × frames × places in a row, height, kernel's width × channels).
        """
        (_, padding), (_, stride), (_, dilation) = self._geometry
        padded = F.pad(images.movedim(2, -1), [0, 0, padding, padding])
        windows = padded.unfold(3, (self.kernel[1] - 1) * dilation + 1, stride)[..., ::dilation]
        # Two copies that each move runs are faster than one that moves single numbers.
        columns = windows.permute(2, 5, 0, 1, 3, 4).contiguous().flatten(2, 4).mT.contiguous()
        return columns.flatten(1, 2)[None].permute(0, 3, 1, 2)

    def _kernel_gradients(self, columns: Tensor, delta: Tensor) -> Tensor:
        """δ is the kernel, and slides down the columns: stride and dilation swap their roles."""
        (padding, _), (stride, _), (dilation, _) = self._geometry
        examples, _, outputs, height, _ = delta.shape
        kernel = delta.permute(0, 2, 3, 1, 4).contiguous().view(examples * outputs, height, 1, -1)
        geometry = (dilation, 1), (padding, 0), (stride, 1)
        products = F.conv2d(columns, kernel.permute(0, 3, 1, 2), None, *geometry, examples)
        wanted = products[0, :, : self.kernel[0]].unflatten(2, (self.kernel[1], -1))
        return wanted.movedim(-1, 1).unflatten(0, (-1, self.operand_shape[0]))

    def input_vectors(self, inputs: Tensor) -> Tensor:
        return self._patches(inputs, self.output_shape[2:])

    def output_vectors(self, delta: Tensor) -> Tensor:
        channels = delta.shape[2] // self.groups
        return delta.transpose(1, 2).reshape(len(delta), self.groups, channels, -1).mT

    def input_order(self) -> Tensor:
        channels = self.operand_shape[1]
        return torch.arange(math.prod(self.operand_shape[1:])).view(-1, channels).T.flatten()

    @cached_property
    def _geometry(self) -> list[tuple[int, ...]]:
        saved = (self.node._saved_padding, self.node._saved_stride, self.node._saved_dilation)
        return [values * len(self.kernel) if len(values) == 1 else values for values in saved]

    def _patches(self, images: Tensor, places: tuple[int, ...]) -> Tensor:
        """(examples, frames, channels, *size) as (examples, groups, places, kernel × channels).

        Channels go last so that the one copy moves long runs: F.unfold is several times slower.
        """
        padding, stride, dilation = self._geometry
        # Output padding can put a transposed convolution's last window past the usual border.
        border = [0, 0]
        for axis in reversed(range(len(self.kernel))):
            reach = (places[axis] - 1) * stride[axis] + (self.kernel[axis] - 1) * dilation[axis] + 1
            border += [padding[axis], max(0, reach - padding[axis] - images.shape[3 + axis])]
        images = images.movedim(2, -1)
        padded = (F.pad(images, border) if any(border) else images).contiguous()

        examples, frames = padded.shape[:2]
        channels = padded.shape[-1] // self.groups
        steps = padded.stride()[2:-1]
        windows = padded.as_strided(
            (examples, self.groups, frames, *places, *self.kernel, channels),
            (
                padded.stride(0),
                channels,
                padded.stride(1),
                *(step * jump for step, jump in zip(steps, stride, strict=True)),
                *(step * jump for step, jump in zip(steps, dilation, strict=True)),
                1,
            ),
        )
        return windows.reshape(examples, self.groups, -1, math.prod(self.kernel) * channels)


def _has_onednn(node: Node) -> bool:
    output, backend = node._input_metadata[0], torch.backends.mkldnn
    is_supported = (output.device.type, output.dtype) == ("cpu", torch.float32)
    return bool(is_supported and backend.is_available() and backend.enabled)


def _examples_as_channels(images: Tensor) -> Tensor:
    """(examples, frames, channels, h, w) as channels-last (frames, examples × channels, h, w)."""
    return images.permute(1, 3, 4, 0, 2).contiguous().flatten(3).permute(0, 3, 1, 2)
