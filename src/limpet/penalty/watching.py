"""Saying, once, when the model changes in a way that the penalty cannot see."""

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


class Watch:
    """It looks at every step, so it reads flags and counters, and values only when those stir."""

    def __init__(self) -> None:
        self._statistics: dict[str, tuple[Any, tuple[int, ...], Tensor]] = {}
        self._told_of_statistics = False
        self._frozen: list[Tensor] = []
        self._scanned: list[Tensor] | None = None
        self._known: set[str] = set()
        """Names that are not held, as the user knows."""

    def start(self, matching: Matching) -> None:
        """From the model as it is now, when a task has been added or a state loaded."""
        watched = matching.state.tasks and not self._told_of_statistics
        layers = layers_with_statistics(matching.model) if watched else {}
        self._statistics = {n: (each, _stamp(each), _values(each)) for n, each in layers.items()}
        found = (find(matching.model, name) for name in matching.state.frozen)
        self._frozen = [parameter for parameter in found if parameter is not None]
        self._scanned = None

    def overlook(self, names: set[str]) -> None:
        self._known |= names

    def look(self, matching: Matching, adapted: Adapted) -> None:
        if self._statistics and (layer := self._moved_statistics()) is not None:
            self._statistics, self._told_of_statistics = {}, True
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
        for name, (layer, stamp, values) in self._statistics.items():
            if layer.training or _stamp(layer) != stamp:
                now = _values(layer)
                if not torch.equal(now, values.to(now)):
                    return name
                self._statistics[name] = layer, _stamp(layer), now
        return None

    def _newly_unheld(self, matching: Matching, adapted: Adapted) -> list[str]:
        if matching.selection is not None or not matching.state.tasks:
            return []
        thawed = [parameter for parameter in self._frozen if parameter.requires_grad]
        adapters = [adapter for switched_on in adapted.values() for adapter in switched_on]
        moving = thawed + [adapter.up for adapter in adapters]
        if self._scanned is not None and list(map(id, moving)) == list(map(id, self._scanned)):
            return []
        self._scanned = moving
        names = _reached(matching.model, thawed, adapters)
        return [n for n in names if n not in matching.state.shapes and n not in self._known]


def _reached(model: nn.Module, thawed: list[Tensor], adapters: list[Adapter]) -> Iterator[str]:
    """The thawed weights, the adapted ones, and those that an adapter has brought with it."""
    names = {parameter: name for name, parameter in named_parameters(model).items()}

    def parts(parameter: Tensor) -> set[str]:
        return set(names.get(parameter, "").split("."))

    # An adapter's copy of a head goes by the name that its two factors share.
    own_names = set().union(*((parts(a.up) & parts(a.down)) - parts(a.weight) for a in adapters))
    factors = {factor for adapter in adapters for factor in adapter.factors}
    training = (a for a in adapters if any(factor.requires_grad for factor in a.factors))
    moving = {*thawed, *(adapter.weight for adapter in training)}
    for parameter, name in names.items():
        brought = parameter.requires_grad and parts(parameter) & own_names
        if parameter not in factors and (brought or parameter in moving):
            yield name


def _stamp(layer: Any) -> tuple[int, ...]:
    buffers = (layer.running_mean, layer.running_var, layer.num_batches_tracked)
    return tuple(buffer._version for buffer in buffers if buffer is not None)


def _values(layer: Any) -> Tensor:
    return torch.cat([layer.running_mean, layer.running_var])
