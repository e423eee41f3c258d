"""A step on a sharded model: `Step` on this process's shards, and sums over processes."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from limpet.distributed.fsdp import Shard, Sharding, distribute_like, is_distributed, local
from limpet.distributed.gathering import flat_zeros, sum_flat
from limpet.distributed.processes import Processes
from limpet.errors import UnsupportedError
from limpet.penalty.held import TermGroup
from limpet.penalty.shards import require_rows, with_full_factors
from limpet.penalty.state import State
from limpet.penalty.step import Forms, Gradients, Step, accumulate, dense_grad
from limpet.support.precision import wide_dtype
from limpet.support.quantised import placeholder
from limpet.weights.adapters import Adapted, Adapter
from limpet.weights.changes import Change

_Slices = dict[Tensor, tuple[Tensor, Shard, int | None]]
"""For each slice of a factor: the factor, its weight's shard, and the axis that was cut, if any."""


class ShardedStep:
    """With diagonals and no adapters, a gradient needs no communication and a value one sum."""

    def __init__(self, state: State, parameters: Mapping[str, Tensor], sharding: Sharding) -> None:
        self._sharding = sharding
        self._processes = Processes(sharding.group)
        self._shards = state.shards
        self._parameters = {name: parameters[name] for held in state.held for name in held.anchors}
        with torch.inference_mode(False):
            self._parts: dict[str, Tensor] = {
                name: nn.Parameter(local(p), p.requires_grad) if is_distributed(p) else p
                for name, p in self._parameters.items()
            }
            weights = {name: placeholder(part) for name, part in self._parts.items()}
        self._step = _LocalStep(state, self._parts, weights)
        self._step.processes = self._processes

    def add_to_grads(self, strength: float, adapted: Adapted) -> None:
        """`.grad += strength · C Δ`."""
        with torch.no_grad():
            own, slices = self._local_adapters(adapted)
            sharded = [
                (self._parts[n], p) for n, p in self._parameters.items() if is_distributed(p)
            ]
            try:
                for part, parameter in sharded:
                    part.grad = local(dense_grad(parameter)) if parameter.requires_grad else None
                self._step.add_to_grads(strength, own)
            finally:
                for part, _ in sharded:
                    part.grad = None
            grads = {piece: piece.grad for piece in slices if piece.grad is not None}
            for factor, gradient in self._of_factors(slices, grads):
                local(dense_grad(factor)).add_(gradient)

    def forms(self, strength: float, adapted: Adapted, gradients: Gradients | None = None) -> Forms:
        """As in `Step`. Every process gets the sums over all shards."""
        if torch.is_grad_enabled():
            raise UnsupportedError(
                "On a sharded model the penalty's gradient cannot be differentiated again. Leave "
                "`create_graph` out."
            )
        if not self._parameters:
            return []
        own, slices = self._local_adapters(adapted)
        found: Gradients = {}
        like = next(iter(self._parts.values()))
        totals = torch.zeros(len(self._parts), dtype=wide_dtype(like), device=like.device)
        by_name = dict(zip(self._parts, totals, strict=True))
        for name, part in self._step.forms(strength, own, None if gradients is None else found):
            if self._shards[name].is_first_copy:
                by_name[name].add_(part.to(totals))
        self._processes.all_reduce(totals)
        if gradients is not None:
            pairs = [
                (p, found[t]) for n, p in self._parameters.items() if (t := self._parts[n]) in found
            ]
            pairs += self._of_factors(slices, found)
            accumulate(gradients, ((p, distribute_like(p, part.to(p.dtype))) for p, part in pairs))
        return list(by_name.items())

    def _local_adapters(self, adapted: Adapted) -> tuple[Adapted, _Slices]:
        """Refreshes the local shards, and returns the adapters restricted to their rows."""
        for name, parameter in self._parameters.items():
            if (part := self._parts[name]) is not parameter:
                part.requires_grad_(parameter.requires_grad)
                if part.data_ptr() != local(parameter).data_ptr():  # FSDP has padded it again
                    part.data = local(parameter)
        names = {p: name for name, p in self._parameters.items() if p in adapted}
        gathered, factors = with_full_factors({p: adapted[p] for p in names}, self._sharding)
        own: dict[Tensor, list[Adapter]] = {}
        slices: _Slices = {}

        def sliced(full: Tensor, shard: Shard, axis: int | None) -> Tensor:
            values = full if axis is None else shard.cut(full, axis)
            piece = nn.Parameter(values, full.requires_grad)
            if full.requires_grad:
                slices[piece] = factors[full], shard, axis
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
                for each in gathered[parameter]
            ]
        return own, slices

    def _of_factors(
        self, slices: _Slices, gradients: Mapping[Tensor, Tensor]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Each factor with this process's part of its gradient, from all the weight's rows."""
        totals = flat_zeros(dict.fromkeys(factor for factor, _, _ in slices.values()))
        for piece, (factor, shard, axis) in slices.items():
            if shard.is_first_copy and piece in gradients:
                total = totals[factor]
                (total if axis is None else shard.cut(total, axis)).add_(gradients[piece])
        sum_flat(totals, self._processes)
        for factor, total in totals.items():
            yield factor, self._sharding.shard(factor).cut(total)


class _LocalStep(Step):
    """Uses thin changes only if a copied base is unchanged in every process."""

    processes: Processes

    def _thin_changes(self, held: TermGroup, adapted: Adapted) -> dict[str, Change] | None:
        thin = super()._thin_changes(held, adapted)
        weights = [(self._parameters[name], anchor) for name, anchor in held.anchors.items()]
        may_differ = any(p in adapted and anchor.values is not None for p, anchor in weights)
        if not (may_differ and held.structure.takes_thin):
            return thin
        return None if self.processes.all_reduce(torch.tensor(int(thin is None))) else thin
