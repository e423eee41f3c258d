"""Taking tensors from a file that may be damaged."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from limpet.errors import UnreadableError
from limpet.support.tensors import all_finite

Shapes = dict[str, tuple[int, ...]]


class Reader:
    """Each tensor is taken once, so that `unread` lists the unexpected ones."""

    def __init__(self, tensors: Mapping[str, Any], source: str) -> None:
        self.unread: dict[str, Any] = {
            key: value for key, value in tensors.items() if not isinstance(value, str)
        }
        self.source = source

    def damaged(self, cause: object) -> UnreadableError:
        return UnreadableError(
            f"{self.source} is damaged: {cause}. Restore it from a copy, or consolidate again."
        )

    def require(self, condition: object, cause: str) -> None:
        if not condition:
            raise self.damaged(cause)

    def take(self, key: str, shape: tuple[int, ...] | None = None) -> Tensor:
        """A finite tensor. With a shape, one of that shape in single or double precision."""
        tensor = self.unread.pop(key, None)
        self.require(isinstance(tensor, Tensor), f"the tensor {key!r} is missing")
        if shape is not None:
            right_type = tensor.dtype in (torch.float32, torch.float64)
            fits = right_type and tensor.shape == shape
            self.require(fits, f"{key!r} has the wrong shape or dtype")
        self.require(all_finite(tensor), f"{key!r} holds NaN or infinity")
        return tensor
