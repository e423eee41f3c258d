"""Running a model in the mixed precision that it trains in."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn


@contextmanager
def autocast_forward(model: nn.Module, dtype: torch.dtype | None) -> Iterator[None]:
    """Calls of the model or of any part of it run under autocast, and the code between does not."""
    if dtype is None:
        yield
        return
    device = next(model.parameters()).device.type
    region, depth = ExitStack(), 0

    def enter(*_: Any) -> None:
        nonlocal depth
        depth += 1
        if depth == 1:
            region.enter_context(torch.autocast(device, dtype))

    def leave(*_: Any) -> None:
        nonlocal depth
        depth = max(depth - 1, 0)
        if not depth:
            region.close()

    with ExitStack() as hooks:
        hooks.callback(region.close)  # an interrupt skips `leave`
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(enter))
            hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        yield
