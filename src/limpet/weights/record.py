"""What a merge must know of an expert's model besides its weights."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from limpet.weights.parameters import find, tied_names, values_of
from limpet.weights.statistics import layers_with_statistics

HALF_PRECISIONS = (torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class ModelRecord:
    """Taken at the latest consolidation. No penalty's value depends on it."""

    statistics: dict[str, Tensor] = field(default_factory=dict)
    """The running means and variances of normalisation layers, by buffer name."""
    tied: dict[str, list[str]] = field(default_factory=dict)
    """All the names of each held parameter that has several."""
    checksums: dict[str, list[int]] = field(default_factory=dict)
    """Of each base weight that is not copied, one for each of `HALF_PRECISIONS`."""

    @staticmethod
    def of(model: nn.Module, held: Collection[str], bases: Collection[str]) -> "ModelRecord":
        statistics = running_statistics(model)
        # Libraries round differently when they dequantise an 8-bit weight.
        exact = [name for name in bases if getattr(find(model, name), "dtype", None) != torch.int8]
        return ModelRecord(
            {name: each.to("cpu", torch.float32, copy=True) for name, each in statistics.items()},
            {name: names for name, names in tied_names(model).items() if name in held},
            {name: checksums(values_of(model, name)) for name in exact},
        )

    def renamed(self, new_names: Mapping[str, str]) -> "ModelRecord":
        return ModelRecord(
            self.statistics,
            {new_names.get(name, name): names for name, names in self.tied.items()},
            {new_names.get(name, name): sums for name, sums in self.checksums.items()},
        )


def running_statistics(model: nn.Module) -> dict[str, Tensor]:
    return {
        f"{name}.{buffer}".removeprefix("."): getattr(layer, buffer)
        for name, layer in layers_with_statistics(model).items()
        for buffer in ("running_mean", "running_var")
        if not nn.parameter.is_lazy(getattr(layer, buffer))
    }


def checksums(weight: Tensor) -> list[int]:
    """Exact on every device, so they show a change that a fingerprint takes for rounding."""
    bits = (weight.detach().to(dtype).view(torch.int16).int() for dtype in HALF_PRECISIONS)
    return [int(each.square_().sum()) for each in bits]
