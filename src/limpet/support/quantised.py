"""Frozen 4-bit and 8-bit weights of bitsandbytes: their shapes and dequantised values."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from limpet.errors import UnsupportedError


def is_quantised(parameter: Tensor) -> bool:
    if getattr(parameter, "quant_state", None) is not None:
        return True
    return parameter.dtype == torch.int8 and hasattr(parameter, "SCB")


def true_shape(parameter: Tensor) -> torch.Size:
    return (getattr(parameter, "quant_state", None) or parameter).shape


def placeholder(parameter: Tensor) -> Tensor:
    """The parameter or, if quantised, a tensor of no memory with its true shape and device."""
    if not is_quantised(parameter):
        return parameter
    zero = torch.zeros((), dtype=torch.float32, device=parameter.device)
    return zero.expand(true_shape(parameter))


def dequantised(layer: Any, weight: Any) -> Tensor:
    """An 8-bit weight moves its scales to its layer at the first forward pass."""
    if hasattr(weight, "quant_state"):
        if getattr(weight.quant_state, "packing_format_for_cpu", False):
            raise UnsupportedError(
                "bitsandbytes has repacked a 4-bit weight for inference on this CPU, which rounds "
                "it again and cannot be undone. Load the model again, and call `model.train()` "
                "before it first runs."
            )
        functional = import_module("bitsandbytes.functional")
        return functional.dequantize_4bit(weight.data, weight.quant_state)
    scales = layer.state.SCB if weight.SCB is None else weight.SCB
    return weight.data * (scales.float()[:, None] / 127)
