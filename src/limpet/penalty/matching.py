"""Matching a state to the model as it is now."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from limpet.distributed.fsdp import Sharding, local, refuse_other_sharding
from limpet.distributed.processes import Processes
from limpet.distributed.replicas import replicas_of
from limpet.errors import MismatchError
from limpet.penalty.bases import Bases, changed_base, with_needed_copies
from limpet.penalty.preconditioning import Preconditioner
from limpet.penalty.sharded_step import ShardedStep
from limpet.penalty.shards import on_shards
from limpet.penalty.state import State
from limpet.penalty.step import Step
from limpet.support.quantised import placeholder, true_shape
from limpet.weights.parameters import (
    find,
    named_parameters,
    own_names,
    select,
    unknown_name,
)

_RELEASE_REMEDY = "Restore it, or stop holding it with `penalty.release([{name!r}])`."


@dataclass(frozen=True, eq=False)
class Matching:
    """A state and all that is derived from it, so that one assignment replaces everything."""

    model: nn.Module
    state: State
    selection: list[str] | None
    """The names that the user chose to hold, if any."""
    parameters: dict[str, Tensor] = field(default_factory=dict)
    """The parameters that the state was last matched to."""
    _seen: list[tuple[Any, ...]] | None = field(default=None, repr=False)

    def current(self, remedy: str = _RELEASE_REMEDY) -> "Matching":
        """With a model that may since have moved, grown or been renumbered."""
        if self._is_current():
            return self
        refuse_other_sharding(self.model)
        if displaced := self._displaced(self._moves()):
            problem = "it was removed, and a later module has taken its number"
            raise _mismatch(displaced[0], problem, remedy)
        moved = self.renumbered()
        parameters = {
            name: _match(self.model, name, shape, remedy)
            for name, shape in moved.state.shapes.items()
        }
        with torch.inference_mode(False), torch.no_grad():
            _refuse_grown_bases(
                moved.state, {name: placeholder(p) for name, p in parameters.items()}
            )
            state = on_shards(moved.state, parameters, Sharding.of(self.model))
            weights = {
                name: placeholder(local(parameter)) for name, parameter in parameters.items()
            }
            state = with_needed_copies(self.model, state.fitted(weights), parameters)
        seen = [(name, p, (p.shape, p.dtype, p.device)) for name, p in parameters.items()]
        return Matching(self.model, state, moved.selection, parameters, seen)

    def _is_current(self) -> bool:
        if self._seen is None:
            return False
        for name, parameter, layout in self._seen:
            unchanged = (parameter.shape, parameter.dtype, parameter.device) == layout
            if not unchanged or find(self.model, name) is not parameter:
                return False
        return self.bases.frozen

    def _moves(self) -> dict[str, str]:
        """The new names of parameters that a change to a list of modules has renumbered."""
        names_now = {parameter: name for name, parameter in named_parameters(self.model).items()}
        return {
            name: now
            for name, parameter in self.parameters.items()
            if (now := names_now.get(parameter)) is not None
            and find(self.model, name) is not parameter
            and _unnumbered(now) == _unnumbered(name)
        }

    def _displaced(self, moves: dict[str, str]) -> list[str]:
        return [name for name in moves.values() if name in self.parameters and name not in moves]

    def renumbered(self) -> "Matching":
        """Matched by name alone, an inserted module would be held in place of the old one."""
        moves = self._moves()
        if not moves or self._displaced(moves):
            return self
        return Matching(
            self.model,
            self.state.renamed(moves),
            self.selection and [moves.get(name, name) for name in self.selection],
            {moves.get(name, name): parameter for name, parameter in self.parameters.items()},
        )

    def without(self, names: list[str], *, anchors: str) -> "Matching":
        """Not yet matched to the model, since other parameters may be missing too."""
        moved = self.renumbered()
        known = [*moved.state.shapes, *(moved.selection or ())]
        released = {
            name if name in known else own
            for name, own in zip(names, own_names(self.model, names, "names"), strict=True)
        }
        if unknown := released.difference(known):
            raise unknown_name(min(unknown), known, "that this penalty holds")
        gone = {name for name in released if find(self.model, name) is None}
        gone |= released.intersection(moved._displaced(moved._moves()))
        return replace(
            moved,
            state=moved.state.without(released, anchors=anchors),
            selection=moved.selection and [name for name in moved.selection if name not in gone],
            parameters={n: p for n, p in moved.parameters.items() if n not in released},
            _seen=None,
        )

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        """The parameters or this process's shards, with placeholders for quantised ones."""
        with torch.inference_mode(False):
            return {
                name: placeholder(local(parameter)) for name, parameter in self.parameters.items()
            }

    @cached_property
    def bases(self) -> Bases:
        return Bases(self.model, self.state, self.parameters)

    @cached_property
    def step(self) -> Step | ShardedStep:
        if self.state.shards and (sharding := Sharding.of(self.model)) is not None:
            return ShardedStep(self.state, self.parameters, sharding)
        return Step(self.state, self.parameters, self.weights)

    @cached_property
    def unequal_replicas(self) -> Processes | None:
        """The data-parallel processes if their states differ, as when each measured its own shard.

        The first use after the state has changed is a collective call.
        """
        replicas = Processes() if self.state.shards else replicas_of(self.model)
        replicas.require_all("penalty.consolidate")
        replicas.require_same(
            {"the number of tasks": self.state.tasks},
            "Under DistributedDataParallel, consolidate or load the penalty in every process.",
        )
        tensors = (tensor for held in self.state.held for tensor in held.tensors)
        return replicas if replicas.difference({str(n): t for n, t in enumerate(tensors)}) else None

    @cached_property
    def preconditioner(self) -> Preconditioner:
        return Preconditioner(self.state, self.parameters, self._layer_parameters)

    def _layer_parameters(self) -> list[str]:
        """What is held now or will be after the next task, in the model's order."""
        wanted = {*self.state.shapes, *select(self.model, self.selection)}
        ordered = [name for name in named_parameters(self.model) if name in wanted]
        return ordered + sorted(wanted.difference(ordered))

    def __getstate__(self) -> dict[str, Any]:
        """Copies leave out what is derived, such as buffers that are views of each other."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__}


def _unnumbered(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "#", name)


def _match(model: nn.Module, name: str, shape: tuple[int, ...], remedy: str) -> Tensor:
    parameter = find(model, name)
    if parameter is None:
        raise _mismatch(name, "the model has no parameter of that name", remedy)
    now = tuple(true_shape(parameter))
    if len(now) != len(shape) or any(map(int.__lt__, now, shape)):
        raise _mismatch(name, f"it shrank or changed its axes, from {shape} to {now}", remedy)
    return parameter


def _refuse_grown_bases(state: State, weights: dict[str, Tensor]) -> None:
    for held in state.held:
        for name, anchor in held.anchors.items():
            if not anchor.copied and weights[name].shape != state.shapes[name]:
                raise changed_base(name)


def _mismatch(name: str, problem: str, remedy: str) -> MismatchError:
    return MismatchError(f"The penalty holds {name!r}, but {problem}. " + remedy.format(name=name))
