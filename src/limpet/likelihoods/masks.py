"""Which predictions count, and how much."""

from collections.abc import Sequence

import torch
from torch import Tensor

from limpet.data.predictions import Prediction
from limpet.errors import BadValueError
from limpet.support.precision import wide_dtype


def squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    """A shape without its axes of length one, so that (N, 1) labels compare equal to (N)."""
    return tuple(size for size in shape if size != 1)


def read_mask(prediction: Prediction, positions: Sequence[int]) -> tuple[Tensor, Tensor | None]:
    """What counts, and the weights unless all are 0 or 1, each as (examples, positions)."""
    outputs, mask = prediction.outputs, prediction.mask
    shape = (len(outputs), *positions)
    if mask is None:
        return outputs.new_ones(shape, dtype=torch.bool).reshape(len(outputs), -1), None
    broadcasts = mask.ndim == len(shape) and all(
        size in (1, wanted) for size, wanted in zip(mask.shape, shape, strict=True)
    )
    if not broadcasts:
        if not _covers_leading_axes(mask.shape[1:], positions):
            raise BadValueError(
                f"A mask of shape {tuple(mask.shape)} does not fit outputs of shape "
                f"{tuple(outputs.shape)}. Give one value for each example or each prediction."
            )
        mask = mask.reshape(len(mask), -1, 1)
        shape = (len(mask), mask.shape[1], torch.Size(positions).numel() // mask.shape[1])
    mask = mask.detach().expand(shape).reshape(len(outputs), -1)
    counted = (mask != 0).to(outputs.device)
    if mask.dtype == torch.bool or ((mask == 0) | (mask == 1)).all():
        return counted, None
    if (wrong := ~mask.isfinite() | (mask < 0)).any():
        raise BadValueError(
            f"The mask holds {mask[wrong][0].item():g}. Its values must be booleans, or weights "
            "that are finite and not negative, with 0 for what does not count."
        )
    return counted, mask.to(outputs.device, wide_dtype(outputs))


def _covers_leading_axes(shape: Sequence[int], positions: Sequence[int]) -> bool:
    """A (1, 4) mask on (4, 4, 4) positions does not: its 4 is meant for a later axis."""
    sizes = squeezed(shape)
    if sizes == squeezed(positions):
        return True
    last = max((axis + 1 for axis, size in enumerate(shape) if size != 1), default=0)
    return tuple(shape[:last]) == tuple(positions[:last])
