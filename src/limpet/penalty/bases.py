"""Checking that frozen base weights, of which no copy is kept, do not change."""

from collections.abc import Hashable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from math import ceil

import torch
from torch import Tensor, nn

from limpet.distributed.fsdp import local, processes_of
from limpet.errors import MismatchError
from limpet.penalty.state import State
from limpet.support.quantised import is_quantised
from limpet.weights.anchors import Anchor
from limpet.weights.fingerprints import excesses
from limpet.weights.parameters import values_of

# A step reads this part of each base, but no fewer rows and entries than these.
_STEPS_A_ROUND = 32
_LEAST_ROWS = 8
_LEAST_ENTRIES = 2**14


class Bases:
    """Merging an adapter changes every row, so each step checks only a few rows."""

    def __init__(self, model: nn.Module, state: State, parameters: Mapping[str, Tensor]) -> None:
        self._model = model
        self._fingerprints = {
            name: anchor.base
            for held in state.held
            for name, anchor in held.anchors.items()
            if anchor.base is not None
        }
        self._parameters = {name: parameters[name] for name in self._fingerprints}
        self._versions: dict[str, int] = {}
        self._steps = 0
        self._processes = processes_of(model) if state.shards else None

    @property
    def frozen(self) -> bool:
        return not any(parameter.requires_grad for parameter in self._parameters.values())

    def check(self, *, all_rows: bool = False) -> None:
        if self._fingerprints:
            with self._processes.all_or_none() if self._processes else nullcontext():
                self._check(all_rows)

    def _check(self, all_rows: bool) -> None:
        self._steps += 1
        names, found, alike = [], [], dict[Hashable, list[str]]()
        for name, parameter in self._parameters.items():
            if all_rows or self._versions.get(name) != parameter._version:
                names.append(name)
                found.append(self._fingerprints[name].excess(values_of(self._model, name)))
            elif not is_quantised(parameter):  # which is replaced when it changes
                part, rounding = local(parameter), self._fingerprints[name].rounding
                alike.setdefault((part.shape, part.dtype, part.device, rounding), []).append(name)
        for group in alike.values():
            parts = [local(self._parameters[name]) for name in group]
            fingerprints = [self._fingerprints[name] for name in group]
            names += group
            found.append(excesses(fingerprints, parts, self._rows(parts[0])))
        if names and not (same := torch.cat([e.to(found[0]) for e in found]) <= 0).all():
            self._versions = {}
            raise changed_base(names[int(same.int().argmin())])
        self._versions = {name: p._version for name, p in self._parameters.items()}

    def _rows(self, weight: Tensor) -> slice:
        rows, width = len(weight), weight.shape[1:].numel()
        count = max(_LEAST_ROWS, ceil(rows / _STEPS_A_ROUND), ceil(_LEAST_ENTRIES / width))
        start = max(0, min(self._steps % (ceil(rows / count) or 1) * count, rows - count))
        return slice(start, start + count)


def changed_base(name: str) -> MismatchError:
    return MismatchError(
        f"The base weight {name!r} has changed since it was consolidated, as when an adapter is "
        "merged into it or the model is another, and this penalty keeps no copy of it. Restore it "
        "(`unmerge_adapter`), or consolidate again after changing it."
    )


def with_needed_copies(model: nn.Module, state: State, parameters: Mapping[str, Tensor]) -> State:
    """Copies a base that has become trainable, and drops the copy of one that is quantised."""
    if state.shards and not (bases := Bases(model, state, parameters)).frozen:
        bases.check(all_rows=True)  # or only some processes would copy

    def updated(name: str, anchor: Anchor) -> Anchor:
        parameter = parameters[name]
        if anchor.base is None:
            quantised = is_quantised(parameter)
            return anchor.without_copy(values_of(model, name)) if quantised else anchor
        if parameter.requires_grad and anchor.base.excess(local(parameter)) <= 0:
            return anchor.with_copy(local(parameter))
        return anchor

    held = (
        replace(held, anchors={name: updated(name, old) for name, old in held.anchors.items()})
        for held in state.held
    )
    return replace(state, held=tuple(held))
