"""`Penalty.precondition`: the dampings by layer, and each structure's preconditioner."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from limpet.distributed.fsdp import local
from limpet.errors import BadValueError
from limpet.penalty.state import State
from limpet.support.arguments import check_number, is_array
from limpet.support.precision import autocast_off
from limpet.terms import Term

Damping = float | Sequence[float] | Mapping[str, float]


def layer_of(name: str) -> str:
    return name.rpartition(".")[0]


def damping_key(damping: Damping) -> float | tuple[float, ...] | frozenset[tuple[str, float]]:
    """The damping, checked and in a form that can be hashed."""

    def checked(value: object) -> float:
        return check_number("damping", value, zero=False)

    if isinstance(damping, Mapping):
        return frozenset((layer, checked(value)) for layer, value in damping.items())
    if isinstance(damping, list | tuple) or is_array(damping):
        return tuple(map(checked, damping))  # type: ignore[arg-type]
    return checked(damping)


def damping_by_layer(damping: Damping, names: Iterable[str]) -> dict[str, float]:
    layers = list(dict.fromkeys(map(layer_of, names)))
    key = damping_key(damping)
    if isinstance(key, float):
        return dict.fromkeys(layers, key)
    if isinstance(key, tuple) and len(key) == len(layers):
        return dict(zip(layers, key, strict=True))
    if isinstance(key, frozenset) and dict(key).keys() == set(layers):
        return dict(key)
    raise BadValueError(
        f"`damping` must be one number, or one for each of the {len(layers)} layers {layers}, as a "
        f"list or by name, but got {damping}."
    )


class Preconditioner:
    """Applies each structure's preconditioner to the gradients."""

    def __init__(
        self, state: State, parameters: dict[str, Tensor], names: Callable[[], list[str]]
    ) -> None:
        self._parameters = parameters
        self._names = names
        self._devices = {parameter.device.type for parameter in parameters.values()}
        alike: dict[type[Term], list[Term]] = {}
        for held in state.held:
            alike.setdefault(held.structure, []).extend(held.terms)
        self._each = [terms[0].preconditioner(terms) for terms in alike.values()]
        self._latest: tuple[Hashable, dict[str, float]] = (None, {})

    def apply(self, damping: Damping) -> None:
        if (key := damping_key(damping)) != self._latest[0]:
            by_layer = damping_by_layer(damping, self._names())
            self._latest = key, {name: by_layer[layer_of(name)] for name in self._parameters}
        gradients = {n: local(p.grad) for n, p in self._parameters.items() if p.grad is not None}
        with torch.no_grad(), autocast_off(self._devices):
            for precondition in self._each:
                precondition(gradients, self._latest[1])
