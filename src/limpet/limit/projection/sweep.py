"""Forward passes that gather the moments of as many layers at once as memory allows."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from limpet.data.nesting import tensors, to_device
from limpet.data.predictions import Predictor
from limpet.distributed.gathering import whole_weights
from limpet.limit.projection.changes import input_rows
from limpet.limit.projection.moments import Moments
from limpet.limit.projection.positions import Weighted
from limpet.support.modes import evaluating
from limpet.support.precision import autocast_off

Observer = Callable[[nn.Module, Tensor], None]


class _Done(BaseException):
    """Ends a forward pass after the last layer that is observed. No model catches it."""


@dataclass
class Group:
    """Layers whose moments are held together."""

    inputs: list[list[nn.Module]]
    """For each input, the layers that read it."""
    stops_early: bool

    def gather(
        self, model: nn.Module, batches: Sequence[Weighted], into: Sequence[Moments], *, new: bool
    ) -> None:
        moments = {layers[0]: each for layers, each in zip(self.inputs, into, strict=True)}

        def observe(batch: Weighted, layer: nn.Module, inputs: Tensor) -> None:
            rows = input_rows(layer, inputs)
            weights = batch.weights(rows.shape[:-1], rows.device)
            counted = weights.nonzero()[:, 0]
            moments[layer].add(rows.reshape(-1, rows.shape[-1])[counted], weights[counted], new=new)
            if self.stops_early and layer is self.inputs[-1][0]:
                raise _Done

        with whole_weights(model), evaluating(model):
            for batch in batches:
                _run(model, batch, list(moments), partial(observe, batch))


def plan(
    model: nn.Module, layers: Sequence[nn.Module], batches: Sequence[Weighted], budget: int
) -> list[Group]:
    """Groups whose moments take `budget` bytes at most, or one input's, from one traced pass."""
    inputs: list[list[nn.Module]] = []
    rows, calls, last = Counter[nn.Module](), Counter[nn.Module](), [torch.zeros(())]
    itemsize: dict[nn.Module, int] = {}

    def trace(layer: nn.Module, values: Tensor) -> None:
        itemsize[layer] = values.itemsize
        calls[layer] += 1
        rows[layer] += input_rows(layer, values).shape[:-1].numel()
        if calls[layer] == 1:
            if values is not last[0] or isinstance(layer, nn.Conv2d):
                inputs.append([])
            inputs[-1].append(layer)
            last[0] = torch.zeros(()) if isinstance(layer, nn.Conv2d) else values

    with whole_weights(model), evaluating(model):
        _run(model, first := min(batches, key=lambda batch: batch.size), layers, trace)
    is_plain = all(calls[layer] == 1 for layer in layers)
    if not is_plain:  # as with experts or a loop, so another batch may take another course
        inputs = [[layer] for layer in layers]
    traced = first.positions[0].numel() if first.positions else first.size
    positions = sum(batch.size for batch in batches)
    groups, free = [Group([], is_plain)], budget
    for sharing in reversed(inputs):  # the group that is not full then has the shortest passes
        weight: Any = sharing[0].weight
        width = max(weight.shape[1:].numel(), getattr(sharing[0], "nx", 0))
        count = positions * max(1, rows[sharing[0]] // traced)
        size = width * min(itemsize.get(sharing[0], 4) * count, 8 * width)
        if size > free and groups[0].inputs:
            groups.insert(0, Group([], is_plain))
            free = budget
        groups[0].inputs.insert(0, sharing)
        free -= size
    return groups


def _run(model: nn.Module, batch: Weighted, layers: Sequence[nn.Module], observe: Observer) -> None:
    def hook(layer: nn.Module, _: nn.Module, args: Any, kwargs: Any) -> None:
        inputs = tensors([args, kwargs])[0]
        with autocast_off([inputs.device.type]):
            observe(layer, inputs)

    # PEFT gives each lower factor a cast copy of its layer's input, which hides that it is shared.
    factors = ((m, getattr(m, "lora_A", None)) for m in model.modules() if not _of_experts(m))
    adapted = {
        a: m for m, each in factors if isinstance(each, nn.ModuleDict) for a in each.values()
    }
    device = next(model.parameters()).device
    with ExitStack() as hooks, suppress(_Done):
        for layer in layers:
            register = adapted.get(layer, layer).register_forward_pre_hook
            hooks.enter_context(register(partial(hook, layer), with_kwargs=True))
        inputs = to_device(batch.batch, device, copy=True, widened=False)
        Predictor(model, batch.forward)(inputs, None)


def _of_experts(module: nn.Module) -> bool:
    """PEFT's adapter of a bare parameter, whose inputs are not those of its module."""
    return hasattr(module, "parameter_name")
