"""Warning once when the model changes in a way that the penalty does not cover."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from limpet.errors import NotHeldWarning, StatisticsMovedWarning
from limpet.penalty.matching import Matching
from limpet.weights.adapters import Adapted, Adapter
from limpet.weights.parameters import find, named_parameters
from limpet.weights.statistics import layers_with_statistics

_CALLER = 4


class Monitor:
    """Runs at every step. It compares values only if a flag or a version counter has changed."""

    def __init__(self) -> None:
        self._statistics: dict[str, tuple[Any, tuple[int, ...], Tensor]] = {}
        self._warned = False
        self._frozen: list[Tensor] = []
        self._scanned: list[Tensor] | None = None
        self._known: set[str] = set()
        """Names that are not held, and need no warning."""

    def start(self, matching: Matching) -> None:
        """Record the model's present state, when a task has been added or a state loaded."""
        is_needed = matching.state.tasks and not self._warned
        layers = layers_with_statistics(matching.model) if is_needed else {}
        self._statistics = {n: (each, _versions(each), _values(each)) for n, each in layers.items()}
        found = (find(matching.model, name) for name in matching.state.frozen)
        self._frozen = [parameter for parameter in found if parameter is not None]
        self._scanned = None

    def ignore(self, names: set[str]) -> None:
        self._known |= names

    def check(self, matching: Matching, adapted: Adapted) -> None:
        if self._statistics and (layer := self._moved_statistics()) is not None:
            self._statistics, self._warned = {}, True
            warnings.warn(
                f"The running statistics of {layer!r} have moved since consolidation. They change "
                "what old tasks get, and no penalty holds them. Call "
                "`limpet.freeze_statistics(model)` after the first task, or filter this warning if "
                "they are meant to move.",
                StatisticsMovedWarning,
                stacklevel=_CALLER,
            )
        if (self._frozen or adapted) and (names := self._newly_unheld(matching, adapted)):
            self._known.update(names)
            warnings.warn(
                f"{names[0]!r} ({len(names)} weights in all) is being trained, directly or through "
                "an adapter, but it was frozen or absent at consolidation, so the penalty does not "
                "hold it. Unfreeze or adapt it before `consolidate`, or consolidate again now; "
                "with `parameters=`, frozen weights can be held in advance.",
                NotHeldWarning,
                stacklevel=_CALLER,
            )

    def _moved_statistics(self) -> str | None:
        for name, (layer, versions, values) in self._statistics.items():
            if layer.training or _versions(layer) != versions:
                now = _values(layer)
                if not torch.equal(now, values.to(now)):
                    return name
                self._statistics[name] = layer, _versions(layer), now
        return None

    def _newly_unheld(self, matching: Matching, adapted: Adapted) -> list[str]:
        if matching.selection is not None or not matching.state.tasks:
            return []
        unfrozen = [parameter for parameter in self._frozen if parameter.requires_grad]
        adapters = [adapter for active in adapted.values() for adapter in active]
        moving = unfrozen + [adapter.up for adapter in adapters]
        if self._scanned is not None and list(map(id, moving)) == list(map(id, self._scanned)):
            return []
        self._scanned = moving
        names = _trained_names(matching.model, unfrozen, adapters)
        return [n for n in names if n not in matching.state.shapes and n not in self._known]


def _trained_names(
    model: nn.Module, unfrozen: list[Tensor], adapters: list[Adapter]
) -> Iterator[str]:
    """The unfrozen weights, the adapted ones, and trainable copies that belong to an adapter."""
    names = {parameter: name for name, parameter in named_parameters(model).items()}

    def parts(parameter: Tensor) -> set[str]:
        return set(names.get(parameter, "").split("."))

    # An adapter's copy of a head has the adapter's name in its own, as the two factors do.
    own_names = set().union(*((parts(a.up) & parts(a.down)) - parts(a.weight) for a in adapters))
    factors = {factor for adapter in adapters for factor in adapter.factors}
    training = (a for a in adapters if any(factor.requires_grad for factor in a.factors))
    moving = {*unfrozen, *(adapter.weight for adapter in training)}
    for parameter, name in names.items():
        is_copy = parameter.requires_grad and parts(parameter) & own_names
        if parameter not in factors and (is_copy or parameter in moving):
            yield name


def _versions(layer: Any) -> tuple[int, ...]:
    buffers = (layer.running_mean, layer.running_var, layer.num_batches_tracked)
    return tuple(buffer._version for buffer in buffers if buffer is not None)


def _values(layer: Any) -> Tensor:
    return torch.cat([layer.running_mean, layer.running_var])
