"""Watching one forward pass, to learn which checks a model needs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# A capacity needs a choice, a ranking or a count.
_ROUTING = {"argmax", "argsort", "argwhere", "bincount", "kthvalue", "nonzero", "one_hot", "sort"}
_ROUTING |= {"topk", "tolist"}


class Habits(TorchFunctionMode):
    """Notes what the model does while it is entered."""

    def __init__(self) -> None:
        super().__init__()
        self.routes = False
        """The data may decide where rows go, as in a mixture of experts."""
        self.dtypes: set[torch.dtype] = set()
        self.gradients: list[bool] = []
        """The `create_graph` of each call of `torch.autograd.grad`."""
        self.detaches = False
        """Something that had a graph was used without it."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if func is torch.autograd.grad:
            self.gradients.append(bool(kwargs.get("create_graph")))
        elif name in _ROUTING or (name == "cumsum" and _counts_rows(*args, **kwargs)):
            self.routes = True
        elif isinstance(result, Tensor) and result.is_floating_point():
            self.dtypes.add(result.dtype)
            if not result.requires_grad and not name.startswith("new_") and "_like" not in name:
                self.detaches |= any(isinstance(a, Tensor) and a.requires_grad for a in args)
        return result


def _counts_rows(input: Tensor, dim: int = 0, **_: Any) -> bool:
    """Counting along a sequence, as positions are found, stays within an example."""
    return input.ndim < 2 or dim not in (-1, input.ndim - 1)
