"""A change of the weights within the input directions that the projection has kept.

It has as many parameters as LoRA's upper factors, so that training it takes little memory even
where the whole model was tuned. Old inputs hardly excite those directions.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from limpet.limit.projection.changes import Change, input_rows
from limpet.support.modes import forked_rng
from limpet.support.precision import widen

_RANK = 16


@dataclass
class _Part:
    """Adds `up @ down` to a layer's matrix."""

    change: Change
    up: Tensor
    down: Tensor
    size: float
    """The mean square of the upper factor that gives the change itself."""

    def shadow_weight(self, layer: nn.Module, inputs: Any) -> None:
        """For a matrix as small as `up`, this is less work than adding to the outputs."""
        weight = self.change.weight.detach()
        vars(layer)["weight"] = weight + self.up.view_as(weight).to(weight)

    def add_to_outputs(self, layer: nn.Module, inputs: Any, outputs: Tensor) -> Tensor:
        added = input_rows(layer, inputs[0]).to(self.down) @ self.down.mT @ self.up.mT
        added = added.mT.reshape(outputs.shape) if isinstance(layer, nn.Conv2d) else added
        return outputs + added.to(outputs)


class Correction:
    """It begins at zero. Of LoRA it changes the upper factor, so the rank stays."""

    def __init__(self, changes: Sequence[Change], uppers: Sequence[Change], lowers: set[nn.Module]):
        self._uppers = [_part(upper, _present(upper), whole=True) for upper in uppers]
        matrices = [c for c in changes if c.layer is not None and c.layer not in lowers]
        with forked_rng({change.weight.device for change in matrices}):
            torch.default_generator.manual_seed(0)
            self._others = [_part(change, _present(change), whole=False) for change in matrices]
        self._parts = self._uppers + self._others

    @property
    def parameters(self) -> list[Tensor]:
        return [part.up for part in self._parts]

    @property
    def scale(self) -> float:
        """The typical size of a parameter that would give the whole change."""
        return (sum(part.size for part in self._parts) / len(self._parts)) ** 0.5

    @contextmanager
    def attached(self) -> Iterator[None]:
        """The model's outputs include it, and its weights do not."""
        with ExitStack() as hooks:
            layer: Any
            for part in self._uppers:
                layer = part.change.layer
                hooks.callback(vars(layer).pop, "weight", None)
                hooks.enter_context(layer.register_forward_pre_hook(part.shadow_weight))
            for part in self._others:
                layer = part.change.layer
                hooks.enter_context(layer.register_forward_hook(part.add_to_outputs))
            yield

    @torch.no_grad()
    def add_to_weights(self, factor: float) -> None:
        for part in self._parts:
            matrix = _present(part.change).addmm(part.up, part.down, alpha=factor)
            part.change.weight.copy_(part.change.weights_for(matrix))


def _present(change: Change) -> Tensor:
    return replace(change, tuned=change.weight.detach()).matrix(change.weight.device)


def _part(change: Change, matrix: Tensor, *, whole: bool) -> _Part:
    if whole or matrix.shape[1] <= _RANK:
        down = torch.eye(matrix.shape[1]).to(widen(matrix))
    else:
        down = torch.svd_lowrank(matrix, q=min(_RANK, *matrix.shape))[2].mT
    up = matrix @ down.mT
    return _Part(change, torch.zeros_like(up, requires_grad=True), down, float(up.square().mean()))
