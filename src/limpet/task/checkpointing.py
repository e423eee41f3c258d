"""Activation checkpointing in evaluation mode, in which models are measured."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import lru_cache, partial, wraps
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.utils import checkpoint as checkpoints

from limpet.errors import UnsupportedError
from limpet.support.modes import evaluation_flags, every_module
from limpet.support.shapes import flash_attention

# More than any one operation saves.
_REMEMBERED = 8
Context = Callable[[], AbstractContextManager[None]]


@contextmanager
def checkpoints_in_force(model: nn.Module, *, later: Context | None = None) -> Iterator[None]:
    """With `later`, the backward pass may come afterwards, and recomputes in that context."""
    modules = every_module(model)
    with ExitStack() as stack:
        # A reentrant checkpoint keeps its parameters out of the graph. The other kind does not.
        if "apply" not in vars(checkpoints.CheckpointFunction):
            stack.enter_context(
                patch.object(checkpoints.CheckpointFunction, "apply", staticmethod(_not_reentrant))
            )
            hooks = _recomputed_as_now(modules, later) if later else _readable_twice()
            stack.enter_context(patch.object(checkpoints, "_checkpoint_hook", hooks))
        if any(_is_from_transformers(kind) for kind in set(map(type, modules))):
            _checkpoint_transformers(stack, modules)
        yield


def _is_from_transformers(kind: type) -> bool:
    return any(base.__module__.startswith("transformers.") for base in kind.__mro__)


def _checkpoint_transformers(stack: ExitStack, modules: list[nn.Module]) -> None:
    """Transformers itself checkpoints only in training mode."""
    transformers = sys.modules["transformers"]
    layer: Any = getattr(transformers, "GradientCheckpointingLayer", None)
    if not hasattr(layer, "gradient_checkpointing"):
        raise UnsupportedError(
            "This version of Transformers has no `GradientCheckpointingLayer` with a flag "
            "`gradient_checkpointing`, so limpet cannot keep activation checkpointing on while it "
            "measures. Install transformers 5, or upgrade limpet."
        )
    for module in modules:
        if vars(module).get("gradient_checkpointing") is True:
            if getattr(getattr(module, "config", None), "use_cache", False):
                stack.enter_context(patch.object(module.config, "use_cache", False))
            if isinstance(module, layer):
                forward = _checkpointed(module.forward, transformers.Cache)
                stack.enter_context(patch.object(module, "forward", forward))


def _not_reentrant(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
    return checkpoints.checkpoint(
        function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state
    )


def _checkpointed(forward: Callable[..., Any], cache: type) -> Callable[..., Any]:
    @wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        # A second run would write to a cache of keys and values again.
        has_cache = any(isinstance(value, cache) for value in (*args, *kwargs.values()))
        if has_cache or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return _not_reentrant(partial(forward, **kwargs), True, *args)

    return run


def _recomputed_as_now(modules: list[nn.Module], context: Context) -> type:
    """The model may be back in training mode by then."""

    class Hooks(checkpoints._checkpoint_hook):
        def __init__(self, frame: Any) -> None:
            super().__init__(frame)
            recompute, flash = frame.recompute_fn, torch.backends.cuda.flash_sdp_enabled()

            def again(*args: Any, **kwargs: Any) -> Any:
                with evaluation_flags(modules), context(), flash_attention(flash):
                    return recompute(*args, **kwargs)

            frame.recompute_fn = again

    return Hooks


def _readable_twice() -> type:
    """A checkpoint unpacks each tensor once a pass, but a rule reads it before autograd does."""

    @lru_cache(maxsize=_REMEMBERED)
    def remembered(unpack: Callable[[Any], Any], holder: Any, backward_pass: int) -> Any:
        return unpack(holder)

    class Hooks(checkpoints._checkpoint_hook):
        def __init__(self, *args: Any) -> None:
            super().__init__(*args)
            unpack = self.unpack_hook
            self.unpack_hook = lambda h: remembered(unpack, h, torch._C._current_graph_task_id())

    return Hooks
