"""The parameters of a `torch.distributions` object, for the checks that compare outputs."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.distributions import Distribution

from limpet.support.precision import widen


def summary_of(distribution: Distribution) -> Tensor:
    """Its parameters side by side, as (*batch_shape, numbers)."""
    shape = distribution.batch_shape
    columns = [widen(values).reshape(*shape, -1) for values in _parameters(distribution, shape)]
    return torch.cat(columns, dim=-1) if columns else torch.zeros(*shape, 1)


def _parameters(distribution: Distribution, shape: torch.Size) -> Iterator[Tensor]:
    if distribution.batch_shape[: len(shape)] != shape:  # shared by the examples
        return
    for name, value in vars(distribution).items():
        if isinstance(value, Distribution):
            yield from _parameters(value, shape)
        elif isinstance(value, Tensor) and value.is_floating_point():
            is_by_example = value.shape[: len(shape)] == shape and "unbroadcasted" not in name
            if is_by_example:
                yield value
