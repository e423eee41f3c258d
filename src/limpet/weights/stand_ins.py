"""Running quantised layers as their dequantised twins, with one layer's numbers alive at a time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from limpet.errors import UnsupportedError
from limpet.support.quantised import dequantised, is_quantised, outline


@contextmanager
def standing_in(model: nn.Module) -> Iterator[dict[Tensor, Tensor]]:
    """Each quantised weight gives way to a parameter of its true shape, which has a gradient."""
    stand_ins: dict[Tensor, Tensor] = {}
    with ExitStack() as undo:
        for layer in model.modules():
            weight = layer._parameters.get("weight") if isinstance(layer, nn.Linear) else None
            if weight is not None and is_quantised(weight):
                dtype = getattr(weight, "quant_state", outline(weight)).dtype
                with torch.inference_mode(False):
                    nothing = torch.zeros((), dtype=dtype, device=weight.device)
                    stand_in = nn.Parameter(nothing.expand(outline(weight).shape), False)
                undo.callback(layer._parameters.update, weight=weight)
                layer._parameters["weight"] = stand_ins[weight] = stand_in
                if "forward" in vars(layer):  # as accelerate sets it, to move the inputs
                    undo.callback(setattr, layer, "forward", layer.forward)
                else:
                    undo.callback(delattr, layer, "forward")
                layer.forward = partial(_forward, layer, weight)
        yield stand_ins


def _forward(layer: Any, quantised: Tensor, x: Tensor) -> Tensor:
    """A plain linear layer to autograd, but what it saves of the weight is made anew when read."""
    stand_in, nothing = layer.weight, layer.weight.data

    def values() -> Tensor:
        return dequantised(layer, quantised).to(nothing.dtype).contiguous()

    def pack(saved: Tensor) -> Any:
        if saved.data_ptr() == stand_in.data_ptr():
            layout = (saved.shape, saved.stride())
            return lambda: values().as_strided(*layout)
        return partial(_unchanged, saved.detach(), saved._version)

    stand_in.data = values()
    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda read: read()):
            bias = None if layer.bias is None else layer.bias.to(stand_in.dtype)
            return F.linear(x.to(stand_in), stand_in, bias).to(x.dtype)
    finally:
        stand_in.data = nothing


def _unchanged(saved: Tensor, version: int) -> Tensor:
    """Under hooks, autograd no longer checks this itself."""
    if saved._version != version:
        raise UnsupportedError(
            "The model overwrites the input of a quantised layer in place, and the curvature of "
            "that layer's weight needs it. Replace the in-place operation, such as `x += layer(x)`."
        )
    return saved
