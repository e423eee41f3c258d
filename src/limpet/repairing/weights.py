"""The weights that a repair moves, and how to put them back."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from limpet.distributed.fsdp import is_sharded
from limpet.errors import BadValueError, UnsupportedError
from limpet.limit.projection import Projection, adapter_origins, base_origins
from limpet.limit.projection.changes import Change, Origins
from limpet.repairing.correction import Correction
from limpet.weights.base_model import has_adapters


def find_origins(model: nn.Module, base: nn.Module | None) -> tuple[Origins, bool]:
    """What makes the model its base, and whether that is with its adapters off."""
    if is_sharded(model):
        raise UnsupportedError("A sharded model cannot be repaired. Load it in one process.")
    if base is None and not has_adapters(model):
        raise BadValueError(
            "The model has no PEFT adapter to switch off, so its base is not known. Pass the model "
            "that it was tuned from as `base=`."
        )
    if any(getattr(module, "merged_adapters", None) for module in model.modules()):
        raise BadValueError("The adapter is merged into the weights. Call `unmerge_adapter` first.")
    switched = has_adapters(model) and (base is None or not has_adapters(base))
    origins = [] if base is None else base_origins(model, base)
    return origins + (adapter_origins(model) if switched else []), switched


@contextmanager
def at_origins(origins: Origins) -> Iterator[None]:
    tuned = [weight.detach().to("cpu", copy=True) for weight, _ in origins]
    try:
        for weight, origin in origins:
            weight.detach().copy_(origin)
        yield
    finally:
        for (weight, _), values in zip(origins, tuned, strict=True):
            weight.detach().copy_(values)


class Path:
    """The projection's path, with the correction that steps have made at one point of it."""

    def __init__(self, model: nn.Module, projection: Projection) -> None:
        self._projection = projection
        changed = {change.layer for change in projection.changes}
        pairs = [(a, b) for a, b in _factors(model) if a in changed and b not in changed]
        self._lowers: set[nn.Module] = {lower for lower, _ in pairs}
        self._uppers = [Change.of(b.weight, torch.zeros(()), b) for _, b in pairs]
        self.correction: Correction | None = None
        self.fraction = self._corrected_at = 0.0

    def move_to(self, fraction: float) -> None:
        """At 1 the model is its base, and without a correction, at 0 it is as it came."""
        for upper in self._uppers:
            upper.weight.detach().copy_(upper.tuned)
        self._projection.move_to(fraction)
        self.fraction = fraction
        if self.correction is not None:
            self.correction.add_to_weights(min((1 - fraction) / (1 - self._corrected_at), 1))

    def begin_correction(self, fraction: float) -> Correction:
        self.move_to(fraction)
        self.correction = Correction(self._projection.changes, self._uppers, self._lowers)
        self._corrected_at = fraction
        return self.correction


def _factors(model: nn.Module) -> Iterator[tuple[Any, Any]]:
    """LoRA's lower and upper factors."""
    layer: Any
    for layer in model.modules():
        if isinstance(getattr(layer, "lora_A", None), nn.ModuleDict):
            yield from ((lower, layer.lora_B[name]) for name, lower in layer.lora_A.items())
