"""Sharding a penalty's state, and gathering it again.

Anchors and diagonals are sharded like their weights. Of an adapter, the factor that runs along the
weight's rows is sharded. An offset is the sum of the processes' offsets.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

from torch import Tensor, nn

from limpet.distributed.fsdp import Shard, Sharding, is_receiver, local
from limpet.distributed.gathering import full_factors
from limpet.distributed.processes import Processes
from limpet.errors import UnsupportedError
from limpet.penalty.held import TermGroup
from limpet.penalty.state import State
from limpet.support.quantised import placeholder
from limpet.terms import Diagonal, Term
from limpet.terms.sharded import Sharded, shard_term
from limpet.weights.adapters import Adapted
from limpet.weights.anchors import Anchor

Move = Callable[[Tensor, int | None], Tensor]
"""Shards or gathers a tensor along an axis, or along the weight's sharded one."""


def on_shards(state: State, parameters: Mapping[str, Tensor], sharding: Sharding | None) -> State:
    """The state, sharded as these parameters are now."""
    shards = {name: sharding.shard(p) for name, p in parameters.items()} if sharding else {}
    if all(state.shards.get(name) == shards.get(name) for name in parameters):
        return state
    full = unsharded(state)
    if not shards:
        return full

    def grown(held: TermGroup) -> TermGroup:
        if all(state.shapes[name] == shards[name].shape for name in held.names):
            return held
        weights = {n: shards[n].join(placeholder(local(parameters[n]))) for n in held.names}
        return held.fitted(weights)

    return replace(full, held=tuple(_cut(grown(h), shards) for h in full.held), shards=shards)


def _cut(held: TermGroup, shards: Mapping[str, Shard]) -> TermGroup:
    anchors = {n: _moved(a, n, shards[n], shards[n].cut_copy) for n, a in held.anchors.items()}
    offset = None if held.offset is None else held.offset * (shards[held.names[0]].index == 0)
    return TermGroup(tuple(shard_term(term, shards) for term in held.terms), anchors, offset)


def unsharded(state: State, *, to: int | None = None) -> State:
    """The full state, on the CPU. With `to`, any process of another rank keeps its own shard."""
    if not state.shards:
        return state
    receives = is_receiver(to)

    def join(name: str) -> Move:
        shard = state.shards[name]
        device = "cpu" if receives else None
        return lambda values, axis: shard.join(values, axis, to=to).to(device=device)

    def full_term(term: Term) -> Term:
        if isinstance(term, Diagonal):
            (name,) = term.shapes
            return term.of(name, join(name)(term.curvature, None))
        return term.full if isinstance(term, Sharded) else term

    def full(held: TermGroup) -> TermGroup:
        anchors = {n: _moved(a, n, state.shards[n], join(n)) for n, a in held.anchors.items()}
        offset, shard = held.offset, state.shards[held.names[0]]
        if offset is not None:
            one_each = replace(shard, shape=(shard.count,), axis=0)
            offset = one_each.join(offset[None], to=to).sum().cpu()
        return TermGroup(tuple(map(full_term, held.terms)), anchors, offset)

    everything = tuple(map(full, state.held))
    return replace(state, held=everything, shards={}) if receives else state


def _moved(anchor: Anchor, name: str, shard: Shard, move: Move) -> Anchor:
    base = anchor.base
    if base is not None:
        require_rows(name, shard)
        base = replace(base, rows=move(base.rows, 0))
    values = None if anchor.values is None else move(anchor.values, None)
    return replace(with_moved_adapters(anchor, name, shard, move), values=values, base=base)


def with_moved_adapters(anchor: Anchor, name: str, shard: Shard, move: Move) -> Anchor:
    if anchor.adapters:
        require_rows(name, shard)
    adapters = tuple(
        replace(past, up=past.up.clone(), down=move(past.down, 1))
        if past.transposed
        else replace(past, up=move(past.up, 0), down=past.down.clone())
        for past in anchor.adapters
    )
    return replace(anchor, adapters=adapters)


def require_rows(name: str, shard: Shard) -> None:
    if shard.axis:
        raise UnsupportedError(
            f"{name!r} has adapters and is sharded along axis {shard.axis}, and limpet needs such "
            "a weight sharded along its first. Let `shard_placement_fn` return None for it."
        )


def with_full_factors(adapted: Adapted, sharding: Sharding) -> tuple[Adapted, dict[Tensor, Tensor]]:
    """The adapters on unsharded copies of their factors, and each copy's original."""
    factors = dict.fromkeys(f for own in adapted.values() for each in own for f in each.factors)
    gathered = full_factors(sharding, Processes(sharding.group), factors)
    copies = {f: nn.Parameter(values, f.requires_grad) for f, values in gathered.items()}
    return {
        weight: [replace(each, up=copies[each.up], down=copies[each.down]) for each in own]
        for weight, own in adapted.items()
    }, {copy: factor for factor, copy in copies.items()}
