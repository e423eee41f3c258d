"""Running quantised layers on dequantised weights, with one layer's values in memory at a time."""

import operator
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from limpet.support.quantised import dequantised, is_quantised, placeholder, true_shape
from limpet.support.tensors import saved_for_backward


@contextmanager
def dequantised_proxies(model: nn.Module) -> Iterator[dict[Tensor, Tensor]]:
    """Replaces each quantised weight by a parameter of its true shape, and maps it to that."""
    proxies: dict[Tensor, Tensor] = {}
    with ExitStack() as undo:
        for layer in model.modules():
            weight = layer._parameters.get("weight") if isinstance(layer, nn.Linear) else None
            if weight is not None and is_quantised(weight):
                dtype = getattr(weight, "quant_state", placeholder(weight)).dtype
                with torch.inference_mode(False):
                    empty = torch.zeros((), dtype=dtype, device=weight.device)
                    proxy = nn.Parameter(empty.expand(true_shape(weight)), False)
                undo.callback(layer._parameters.update, weight=weight)
                layer._parameters["weight"] = proxies[weight] = proxy
                undo.enter_context(patch.object(layer, "forward", partial(_forward, layer, weight)))
        yield proxies


def _forward(layer: Any, quantised: Tensor, x: Tensor) -> Tensor:
    """`F.linear`, except that the saved weight is dequantised again in the backward pass."""
    proxy, empty = layer.weight, layer.weight.data

    def values() -> Tensor:
        return dequantised(layer, quantised).to(empty.dtype).contiguous()

    def pack(saved: Tensor) -> Any:
        if saved.data_ptr() == proxy.data_ptr():
            layout = (saved.shape, saved.stride())
            return lambda: values().as_strided(*layout)
        return saved_for_backward(saved)

    proxy.data = values()
    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, operator.call):
            bias = None if layer.bias is None else layer.bias.to(proxy.dtype)
            return F.linear(x.to(proxy), proxy, bias).to(x.dtype)
    finally:
        proxy.data = empty
