"""DeepSpeed's stages 1 and 2: weights are replicated, but each process updates one partition.

After the backward pass it has moved the gradients out of `.grad` and into those partitions.
"""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from limpet.errors import UnsupportedError

_IN_THE_LOSS = "Add `penalty()` to the loss instead."
_ATTRIBUTES = {"_hp_mapping", "get_full_hp_param"}
_optimizers: WeakSet[Any] = WeakSet()


def partitioned(model: nn.Module) -> list[Any]:
    """The parameters that a DeepSpeed optimizer updates in partitions."""
    deepspeed = sys.modules.get("deepspeed")
    if deepspeed is None or not deepspeed.comm.is_initialized():
        return []
    mapped: list[Any] = [p for p in model.parameters() if not _ATTRIBUTES.isdisjoint(vars(p))]
    # DeepSpeed's public accessor shows whether the name is still in use.
    probe = SimpleNamespace(_hp_mapping=None, get_full_hp_param=lambda: True)
    is_in_use = deepspeed.utils.safe_get_full_fp32_param(probe)
    if not (is_in_use and all(hasattr(parameter, "_hp_mapping") for parameter in mapped)):
        raise UnsupportedError(
            "This version of DeepSpeed no longer links parameters to their partitions by "
            "`_hp_mapping`, so limpet cannot reach them. Install deepspeed 0.20, or upgrade limpet."
        )
    return mapped if any(parameter._hp_mapping for parameter in mapped) else []


@contextmanager
def into_partitions(parameters: list[Any]) -> Iterator[None]:
    """What the block adds to `.grad`, alike in each process, goes where DeepSpeed reads it."""
    slices = {p: _gradient_slice(p) for p in parameters if p._hp_mapping is not None}
    scale = _loss_scale(next(iter(slices))._hp_mapping) if slices else 1.0
    before = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    try:
        yield
        with torch.no_grad():
            for parameter, total in slices.items():
                if parameter.grad is not None:
                    own, added = parameter._hp_mapping.lp_fragment_address, parameter.grad.flatten()
                    if total.numel() < added.numel():
                        added = added.narrow(0, own.start, own.numel)
                    total.add_(added.view(total.shape).to(total), alpha=scale)
    finally:
        for parameter, gradient in zip(parameters, before, strict=True):
            parameter.grad = gradient


def _gradient_slice(parameter: Any) -> torch.Tensor:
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
            f"`backward` makes both calls, and nothing can run between them. {_IN_THE_LOSS}"
        )
    return mapping.get_lp_grad_fragment(parameter._index_in_param_group)


def _loss_scale(mapping: Any) -> float:
    """Only the optimizer has it, and no parameter links to that, so it is searched for once."""
    kind = sys.modules["deepspeed.runtime.base_optimizer"].ZeROOptimizer
    for candidates in (_optimizers.copy, gc.get_objects):
        for each in candidates():
            if issubclass(type(each), kind) and any(
                value is mapping.gradient_dict for value in vars(each).values()
            ):
                _optimizers.add(each)
                one = torch.ones((), device=mapping.lp_fragment.device, requires_grad=True)
                with torch.enable_grad():
                    return float(each.scale_if_loss(one.clone()).detach())
    raise UnsupportedError(f"DeepSpeed's loss scale cannot be found. {_IN_THE_LOSS}")


def update_partitions(model: nn.Module) -> None:
    """Call it after writing to the weights, or the next step undoes the change."""
    for parameter in partitioned(model):
        if parameter._hp_mapping is not None:
            parameter._hp_mapping.update_hp()
