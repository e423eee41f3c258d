"""The diagonal quadratic that holds one parameter."""

from dataclasses import dataclass

import torch
from torch import Tensor

from limpet.support.precision import wide_dtype


def pad_to(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The values in the leading corner of zeros of a larger shape."""
    if values.shape == shape:
        return values
    padded = values.new_zeros(shape)
    padded[tuple(map(slice, values.shape))] = values
    return padded


def snapshot(parameter: Tensor) -> Tensor:
    dtype = wide_dtype(parameter)
    return parameter.detach().to(dtype, copy=True, memory_format=torch.preserve_format)


@dataclass(frozen=True)
class HeldDiagonal:
    """`Σ curvature · (θ − anchor)² + offset`."""

    curvature: Tensor
    anchor: Tensor
    offset: Tensor

    @staticmethod
    def at(parameter: Tensor, curvature: Tensor) -> "HeldDiagonal":
        anchor = snapshot(parameter)
        return HeldDiagonal(_like(anchor, curvature), anchor, anchor.new_zeros(()))

    def decayed(self, decay: float) -> "HeldDiagonal":
        if decay == 1:
            return self
        return HeldDiagonal(self.curvature * decay, self.anchor, self.offset * decay)

    def plus(self, new: "HeldDiagonal", anchors: str) -> "HeldDiagonal":
        """Two quadratics are one, centred on their weighted mean, plus a constant."""
        curvature = self.curvature + new.curvature
        if anchors == "latest":
            return HeldDiagonal(curvature, new.anchor, new.offset)
        old_share = (self.curvature / curvature).where(curvature > 0, 0)
        gap = self.anchor - new.anchor
        offset = self.offset + (new.curvature * old_share * gap * gap).sum()
        return HeldDiagonal(curvature, new.anchor.lerp(self.anchor, old_share), offset)

    def fitted(self, parameter: Tensor) -> "HeldDiagonal":
        """On the parameter's device, dtype and memory layout, and free on any part it has grown."""
        like = torch.empty_like(parameter, dtype=wide_dtype(parameter))
        curvature, anchor = (
            _like(like, pad_to(values, like.shape)) for values in (self.curvature, self.anchor)
        )
        return HeldDiagonal(curvature, anchor, self.offset.to(like))


def _like(model: Tensor, values: Tensor) -> Tensor:
    """Elementwise kernels are fastest when all their arguments have the same strides."""
    same = (values.device, values.dtype, values.stride()) == (
        model.device,
        model.dtype,
        model.stride(),
    )
    return values if same else torch.empty_like(model).copy_(values)
