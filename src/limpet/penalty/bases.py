"""Making sure that a base of which no copy is kept stays as it was."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from math import ceil

from torch import Tensor, nn

from limpet.distributed.fsdp import local, processes_of
from limpet.errors import MismatchError
from limpet.penalty.state import State
from limpet.support.quantised import is_quantised
from limpet.support.tensors import stacked
from limpet.weights.anchors import Anchor
from limpet.weights.parameters import values_of

# A step reads this part of each base, but no fewer rows and entries than these.
_STEPS_A_ROUND = 32
_LEAST_ROWS = 8
_LEAST_ENTRIES = 2**14


class Bases:
    """Merging an adapter in changes every row, so a step need look at a few only."""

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

    def check(self, *, whole: bool = False) -> None:
        if self._fingerprints:
            with self._processes.all_or_none() if self._processes else nullcontext():
                self._check(whole)

    def _check(self, whole: bool) -> None:
        self._steps += 1
        excess = {}
        for name, parameter in self._parameters.items():
            if whole or self._versions.get(name) != parameter._version:
                excess[name] = self._fingerprints[name].excess(values_of(self._model, name))
            elif not is_quantised(parameter):  # which is replaced when it changes
                part = local(parameter)
                excess[name] = self._fingerprints[name].excess(part, self._rows(part))
        if excess and not (same := stacked(list(excess.values())) <= 0).all():
            self._versions = {}
            raise changed_base(list(excess)[int(same.int().argmin())])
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
    """A base that starts to train is copied while it still can be, and a quantised one never is."""
    if state.shards and not (bases := Bases(model, state, parameters)).frozen:
        bases.check(whole=True)  # or only some processes would copy

    def suited(name: str, anchor: Anchor) -> Anchor:
        parameter = parameters[name]
        if anchor.base is None:
            quantised = is_quantised(parameter)
            return anchor.without_copy(values_of(model, name)) if quantised else anchor
        if parameter.requires_grad and anchor.base.excess(local(parameter)) <= 0:
            return anchor.with_copy(local(parameter))
        return anchor

    held = (
        replace(held, anchors={name: suited(name, old) for name, old in held.anchors.items()})
        for held in state.held
    )
    return replace(state, held=tuple(held))
