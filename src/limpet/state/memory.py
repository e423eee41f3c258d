"""Everything that a penalty holds, and how a task is added to it."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from itertools import chain

import torch
from torch import Tensor

from limpet.state.diagonal import HeldDiagonal
from limpet.state.kronecker import HeldLayer
from limpet.support.precision import wide_dtype
from limpet.terms.curvature import Block, Curvature


def tensors_of(held: HeldDiagonal | HeldLayer) -> dict[str, Tensor]:
    values = {part.name: getattr(held, part.name) for part in fields(held)}
    return {name: value for name, value in values.items() if isinstance(value, Tensor)}


def _summed(layers: Iterable[HeldLayer], anchors: str, merged: bool) -> tuple[HeldLayer, ...]:
    """With those that hold the same parameters added up."""
    sums: dict[tuple[tuple[Block, ...], int], HeldLayer] = {}
    for layer in layers:
        key = (layer.blocks, layer.groups)
        sums[key] = sums[key].plus(layer, anchors, merged) if key in sums else layer
    return tuple(sums.values())


@dataclass(frozen=True)
class Memory:
    """The sum of the finished tasks' quadratics. Its tensors are never written to."""

    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """Of every parameter that is held."""
    treatments: dict[str, str] = field(default_factory=dict)
    diagonals: dict[str, HeldDiagonal] = field(default_factory=dict)
    layers: tuple[HeldLayer, ...] = ()
    history: tuple[tuple[str, int], ...] = ()
    """What was measured, and for how many tasks in a row."""

    @property
    def tasks(self) -> int:
        return sum(count for _, count in self.history)

    @property
    def bytes(self) -> int:
        parts: list[HeldDiagonal | HeldLayer] = [*self.diagonals.values(), *self.layers]
        return sum(tensor.nbytes for held in parts for tensor in tensors_of(held).values())

    def after(
        self,
        curvature: Curvature,
        parameters: Mapping[str, Tensor],
        *,
        decay: float,
        anchors: str,
        merged: bool,
    ) -> "Memory":
        """With one more task, which ended at the parameters' present values."""
        diagonals = {name: held.decayed(decay) for name, held in self.diagonals.items()}
        layers = [held.decayed(decay) for held in self.layers]
        if anchors == "latest":
            for name in diagonals.keys() - curvature.diagonals.keys():
                diagonals[name] = HeldDiagonal.at(parameters[name], diagonals[name].curvature)
            layers = [held.reanchored(parameters) for held in layers]

        for name, values in curvature.diagonals.items():
            new = HeldDiagonal.at(parameters[name], values)
            diagonals[name] = diagonals[name].plus(new, anchors) if name in diagonals else new
        new_layers = (HeldLayer.at(parameters, factors) for factors in curvature.layers)
        summed = _summed(chain(layers, new_layers), anchors, merged)

        measured = curvature.diagonal().keys()
        treatments = curvature.treatments | self.treatments
        treatments |= {name: curvature.treatments[name] for name in measured}
        history = (*self.history, (curvature.summary, 1))
        if self.history and self.history[-1][0] == curvature.summary:
            history = (*self.history[:-1], (curvature.summary, self.history[-1][1] + 1))
        shapes = {name: tuple(parameters[name].shape) for name in treatments}
        return Memory(shapes, treatments, diagonals, summed, history)

    def importance(self, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        total = {
            name: torch.zeros(
                shape, dtype=wide_dtype(parameters[name]), device=parameters[name].device
            )
            for name, shape in self.shapes.items()
        }
        for name, held in self.diagonals.items():
            total[name] += held.curvature
        for layer in self.layers:
            for name, values in layer.diagonal().items():
                total[name] += values
        return total

    def without(self, names: Collection[str], *, anchors: str, merged: bool) -> "Memory":
        # Without its bias, a layer may equal one that other tasks held by its weight alone.
        left = filter(None, (layer.without(names) for layer in self.layers))
        return Memory(
            {name: shape for name, shape in self.shapes.items() if name not in names},
            {name: words for name, words in self.treatments.items() if name not in names},
            {name: held for name, held in self.diagonals.items() if name not in names},
            _summed(left, anchors, merged),
            self.history,
        )

    def renamed(self, new_names: Mapping[str, str]) -> "Memory":
        def new(name: str) -> str:
            return new_names.get(name, name)

        return Memory(
            {new(name): shape for name, shape in self.shapes.items()},
            {new(name): words for name, words in self.treatments.items()},
            {new(name): held for name, held in self.diagonals.items()},
            tuple(
                replace(layer, blocks=tuple(replace(b, name=new(b.name)) for b in layer.blocks))
                for layer in self.layers
            ),
            self.history,
        )

    def fitted(self, parameters: Mapping[str, Tensor]) -> "Memory":
        """For parameters that may have moved to another device or dtype, or grown."""
        return replace(
            self,
            shapes={name: tuple(parameters[name].shape) for name in self.shapes},
            diagonals={n: held.fitted(parameters[n]) for n, held in self.diagonals.items()},
            layers=tuple(layer.fitted(parameters) for layer in self.layers),
        )
