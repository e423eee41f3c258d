"""Running a model in the mixed precision that it trains in."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from limpet.support.modes import wrapped_forwards


@contextmanager
def autocast_forward(model: nn.Module, dtype: torch.dtype | None) -> Iterator[None]:
    """Calls of the model or of any part of it run under autocast, and the code between does not."""
    if dtype is None:
        yield
        return
    device, is_inside = next(model.parameters()).device.type, False

    def run(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_inside
        if is_inside:  # where the model may have switched autocast off itself
            return forward(*args, **kwargs)
        is_inside = True
        try:
            # Inside a caller's own autocast, cached casts would outlive a change of the weights.
            with torch.autocast(device, dtype, cache_enabled=False):
                return forward(*args, **kwargs)
        finally:
            is_inside = False

    with wrapped_forwards(model.modules(), run):
        yield
