"""DeepSpeed's stages 1 and 2: weights are whole, but each process steps a slice of its own.

After the backward pass it has moved the gradients out of `.grad` and into those slices.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from limpet.errors import UnsupportedError

_IN_THE_LOSS = "Add `penalty()` to the loss instead."


def partitioned(model: nn.Module) -> list[Any]:
    """The parameters that a living DeepSpeed optimizer steps in slices."""
    if "deepspeed" not in sys.modules:
        return []
    mapped = [parameter for parameter in model.parameters() if hasattr(parameter, "_hp_mapping")]
    return mapped if any(parameter._hp_mapping for parameter in mapped) else []


@contextmanager
def into_partitions(parameters: list[Any]) -> Iterator[None]:
    """What the block adds to `.grad`, alike in each process, goes where DeepSpeed reads it."""
    slices = {p: _gradient_slice(p) for p in parameters if p._hp_mapping is not None}
    before = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    try:
        yield
        with torch.no_grad():
            for parameter, (total, scale) in slices.items():
                if parameter.grad is not None:
                    own, added = parameter._hp_mapping.lp_fragment_address, parameter.grad.flatten()
                    if total.numel() < added.numel():
                        added = added.narrow(0, own.start, own.numel)
                    total.add_(added.view(total.shape).to(total), alpha=scale)
    finally:
        for parameter, gradient in zip(parameters, before, strict=True):
            parameter.grad = gradient


def _gradient_slice(parameter: Any) -> tuple[torch.Tensor, float]:
    """With the loss scale that it is under."""
    mapping = parameter._hp_mapping
    if mapping.use_offload:
        raise UnsupportedError(
            "With `offload_optimizer`, DeepSpeed has taken the gradient's norm during the backward "
            f"pass, and would clip without what `penalty.backward()` adds. {_IN_THE_LOSS}"
        )
    if mapping.gradient_dict.get(mapping.param_group_index) is None:
        raise UnsupportedError(
            "DeepSpeed holds no gradients now. Call `penalty.backward()` between `engine.backward` "
            "and `engine.step`, when `engine.is_gradient_accumulation_boundary()`. Accelerate's "
            f"`backward` makes both calls, and leaves no room for it. {_IN_THE_LOSS}"
        )
    scale = getattr(getattr(parameter, "_zero_optimizer", None), "loss_scale", 1.0)
    return mapping.get_lp_grad_fragment(parameter._index_in_param_group), float(scale)


def update_partitions(model: nn.Module) -> None:
    """After the weights were changed by hand, or the next step would undo that."""
    for parameter in partitioned(model):
        if parameter._hp_mapping is not None:
            parameter._hp_mapping.update_hp()
