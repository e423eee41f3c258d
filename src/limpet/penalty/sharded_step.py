"""A step on a sharded model: the ordinary one on this process's parts, and sums over processes."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from limpet.distributed.fsdp import Shard, Sharding, is_spread, local, spread_like
from limpet.distributed.gathering import sum_together, zeros_together
from limpet.distributed.processes import Processes
from limpet.errors import UnsupportedError
from limpet.penalty.held import Held
from limpet.penalty.shards import require_rows, with_whole_factors
from limpet.penalty.state import State
from limpet.penalty.step import Step
from limpet.support.precision import wide_dtype
from limpet.support.quantised import outline
from limpet.weights.adapters import Adapted, Adapter
from limpet.weights.changes import Change

_Slices = dict[Tensor, tuple[Tensor, Shard, int | None]]
"""For each slice of a factor: the factor, its weight's shard, and the axis that was cut, if any."""


class ShardedStep:
    """With diagonals and no adapters, a gradient needs no exchange, and a value one of numbers."""

    def __init__(self, state: State, parameters: Mapping[str, Tensor], sharding: Sharding) -> None:
        self._sharding = sharding
        self._processes = Processes(sharding.group)
        self._shards = state.shards
        self._parameters = {name: parameters[name] for held in state.held for name in held.anchors}
        with torch.inference_mode(False):
            self._parts: dict[str, Tensor] = {
                name: nn.Parameter(local(p), p.requires_grad) if is_spread(p) else p
                for name, p in self._parameters.items()
            }
            weights = {name: outline(part) for name, part in self._parts.items()}
        self._step = _Agreeing(state, self._parts, weights)
        self._step.processes = self._processes

    def add_to_grads(self, strength: float, adapted: Adapted) -> None:
        """`.grad += strength · C Δ`."""
        with torch.no_grad():
            own, slices = self._own(adapted)
            spread = [(self._parts[n], p) for n, p in self._parameters.items() if is_spread(p)]
            try:
                for part, parameter in spread:
                    part.grad = _own_grad(parameter) if parameter.requires_grad else None
                self._step.add_to_grads(strength, own)
            finally:
                for part, _ in spread:
                    part.grad = None
            grads = {piece: piece.grad for piece in slices if piece.grad is not None}
            for factor, gradient in self._of_factors(slices, grads):
                _own_grad(factor).add_(gradient)

    def value(self, strength: float, adapted: Adapted) -> Tensor:
        """The whole penalty in every process, as one node of the autograd graph."""
        gradients: dict[Tensor, Tensor] = {}
        parts = self.doubled(strength, adapted, gradients if torch.is_grad_enabled() else None)
        value = torch.stack([part for _, part in parts]).sum() / 2
        return _Value.apply(value, list(gradients.values()), *gradients)

    def doubled(
        self, strength: float, adapted: Adapted, gradients: dict[Tensor, Tensor] | None = None
    ) -> list[tuple[str, Tensor]]:
        """Twice the value, by weight. It fills `gradients`, if that is given."""
        if not self._parameters:
            return []
        with torch.no_grad():
            own, slices = self._own(adapted)
            found: dict[Tensor, Tensor] = {}
            like = next(iter(self._parts.values()))
            totals = torch.zeros(len(self._parts), dtype=wide_dtype(like), device=like.device)
            by_name = dict(zip(self._parts, totals, strict=True))
            for name, part in self._step.doubled(
                strength, own, None if gradients is None else found
            ):
                if self._shards[name].is_first_copy:
                    by_name[name].add_(part.to(totals))
            self._processes.add_up(totals)
            if gradients is not None:
                parts = ((p, found.get(self._parts[n])) for n, p in self._parameters.items())
                for leaf, values in (*parts, *self._of_factors(slices, found)):
                    if values is not None:
                        spread = spread_like(leaf, values.to(leaf.dtype))
                        gradients[leaf] = gradients[leaf] + spread if leaf in gradients else spread
        return list(by_name.items())

    def _own(self, adapted: Adapted) -> tuple[Adapted, _Slices]:
        """Brings the parts up to date, and gives the adapters that change their rows."""
        for name, parameter in self._parameters.items():
            if (part := self._parts[name]) is not parameter:
                part.requires_grad_(parameter.requires_grad)
                if part.data_ptr() != local(parameter).data_ptr():  # FSDP pads a shard anew
                    part.data = local(parameter)
        names = {p: name for name, p in self._parameters.items() if p in adapted}
        wholes, factors = with_whole_factors({p: adapted[p] for p in names}, self._sharding)
        own: dict[Tensor, list[Adapter]] = {}
        slices: _Slices = {}

        def sliced(whole: Tensor, shard: Shard, axis: int | None) -> Tensor:
            values = whole if axis is None else shard.cut(whole, axis)
            piece = nn.Parameter(values, whole.requires_grad)
            if whole.requires_grad:
                slices[piece] = factors[whole], shard, axis
            return piece

        for parameter, name in names.items():
            part, shard = self._parts[name], self._shards[name]
            require_rows(name, shard)
            own[part] = [
                Adapter(
                    part,
                    sliced(each.up, shard, None if each.transposed else 0),
                    sliced(each.down, shard, 1 if each.transposed else None),
                    each.scale,
                    each.transposed,
                )
                for each in wholes[parameter]
            ]
        return own, slices

    def _of_factors(
        self, slices: _Slices, gradients: Mapping[Tensor, Tensor]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Each factor with this process's part of its gradient, from all the weight's rows."""
        totals = zeros_together(dict.fromkeys(factor for factor, _, _ in slices.values()))
        for piece, (factor, shard, axis) in slices.items():
            if shard.is_first_copy and piece in gradients:
                total = totals[factor]
                (total if axis is None else shard.cut(total, axis)).add_(gradients[piece])
        sum_together(totals, self._processes)
        for factor, total in totals.items():
            yield factor, self._sharding.shard(factor).cut(total)


class _Agreeing(Step):
    """A change is thin only if no process has seen its part of a copied base change."""

    processes: Processes

    def _thin_changes(self, held: Held, adapted: Adapted) -> dict[str, Change] | None:
        thin = super()._thin_changes(held, adapted)
        weights = [(self._parameters[name], anchor) for name, anchor in held.anchors.items()]
        may_differ = any(p in adapted and anchor.values is not None for p, anchor in weights)
        if not (may_differ and held.structure.takes_thin):
            return thin
        return None if self.processes.add_up(torch.tensor(int(thin is None))) else thin


class _Value(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *leaves: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError(
                "On a sharded model the penalty's gradient cannot be differentiated again. Leave "
                "`create_graph` out."
            )
        return None, None, *(each * upstream.to(each.device) for each in ctx.saved_tensors)


def _own_grad(parameter: Tensor) -> Tensor:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return local(parameter.grad)
