"""Matching what is remembered to the model as it is now."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from limpet.state.memory import Memory
from limpet.state.preconditioning import Preconditioner
from limpet.state.quadratic import Quadratic
from limpet.weights.parameters import (
    find,
    is_sharded,
    named_parameters,
    own_names,
    refuse_sharded_modules,
    select,
    unknown_name,
)

_RELEASE_REMEDY = "Restore it, or stop holding it with `penalty.release([{name!r}])`."


@dataclass(frozen=True, eq=False)
class Hold:
    """A memory and all that is derived from it, so that one assignment replaces everything."""

    model: nn.Module
    memory: Memory
    selection: list[str] | None
    """The names that the user chose to hold, if any."""
    parameters: dict[str, Tensor]
    """The parameters that the memory was last matched to."""
    _seen: list[tuple[Any, ...]] | None = field(default=None, repr=False)

    def matched(self, remedy: str = _RELEASE_REMEDY) -> "Hold":
        """The hold on a model that may since have moved, grown or been renumbered."""
        if self._is_current():
            return self
        refuse_sharded_modules(self.model)
        for name in self._displaced(self._moves()):
            raise _mismatch(name, "it was removed, and a later module has taken its number", remedy)
        hold = self.renumbered()
        parameters = {
            name: _match(self.model, name, shape, remedy)
            for name, shape in hold.memory.shapes.items()
        }
        with torch.inference_mode(False), torch.no_grad():
            memory = hold.memory.fitted(parameters)
        seen = [(name, p, (p.shape, p.dtype, p.device)) for name, p in parameters.items()]
        return Hold(self.model, memory, hold.selection, parameters, seen)

    def _is_current(self) -> bool:
        if self._seen is None:
            return False
        for name, parameter, looks in self._seen:
            unchanged = (parameter.shape, parameter.dtype, parameter.device) == looks
            if not unchanged or find(self.model, name) is not parameter:
                return False
        return True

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

    def renumbered(self) -> "Hold":
        """Matched by name alone, an inserted module would be held in place of the old one."""
        moves = self._moves()
        if not moves or self._displaced(moves):
            return self
        return Hold(
            self.model,
            self.memory.renamed(moves),
            self.selection and [moves.get(name, name) for name in self.selection],
            {moves.get(name, name): parameter for name, parameter in self.parameters.items()},
        )

    def without(self, names: list[str], *, anchors: str, merged: bool) -> "Hold":
        """Not matched yet, for other parameters may be missing too."""
        hold = self.renumbered()
        known = [*hold.memory.shapes, *(hold.selection or ())]
        released = {
            name if name in known else own
            for name, own in zip(names, own_names(self.model, names, "names"), strict=True)
        }
        for name in sorted(released.difference(known)):
            raise unknown_name(name, known, "that this penalty holds")
        gone = {name for name in released if find(self.model, name) is None}
        gone |= released.intersection(hold._displaced(hold._moves()))
        return replace(
            hold,
            memory=hold.memory.without(released, anchors=anchors, merged=merged),
            selection=hold.selection and [name for name in hold.selection if name not in gone],
            parameters={n: p for n, p in hold.parameters.items() if n not in released},
            _seen=None,
        )

    @cached_property
    def quadratic(self) -> Quadratic:
        return Quadratic(self.memory, self.parameters)

    @cached_property
    def preconditioner(self) -> Preconditioner:
        return Preconditioner(self.memory, self.parameters, self._layer_parameters)

    def _layer_parameters(self) -> list[str]:
        """What is held now or will be after the next task, in the model's order."""
        wanted = {*self.memory.shapes, *select(self.model, self.selection)}
        ordered = [name for name in named_parameters(self.model) if name in wanted]
        return ordered + sorted(wanted.difference(ordered))

    def __getstate__(self) -> dict[str, Any]:
        """Copies leave out the derived objects, whose buffers are views of each other."""
        return {k: v for k, v in vars(self).items() if k not in ("quadratic", "preconditioner")}


def _unnumbered(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "#", name)


def _match(model: nn.Module, name: str, shape: tuple[int, ...], remedy: str) -> Tensor:
    parameter = find(model, name)
    if parameter is None:
        problem = "the model has no parameter of that name"
    elif parameter.ndim != len(shape) or any(map(int.__lt__, parameter.shape, shape)):
        problem = f"it shrank or changed its axes, from {shape} to {tuple(parameter.shape)}"
    elif is_sharded(parameter):
        problem = "it is now sharded (FSDP, ZeRO-3), and limpet needs whole parameters"
    else:
        return parameter
    raise _mismatch(name, problem, remedy)


def _mismatch(name: str, problem: str, remedy: str) -> ValueError:
    return ValueError(f"The penalty holds {name!r}, but {problem}. " + remedy.format(name=name))
