"""Taking a finished task's anchors from the model, and the parameters' values at them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from limpet.distributed.fsdp import Sharding, local, shard_for
from limpet.errors import NotFiniteError
from limpet.penalty.matching import Matching
from limpet.penalty.settings import Settings
from limpet.penalty.shards import with_full_factors, with_moved_adapters
from limpet.support.quantised import is_quantised, placeholder
from limpet.support.tensors import all_finite
from limpet.terms import Curvature, Term
from limpet.weights.adapters import Adapted, adapted_weights
from limpet.weights.anchors import Anchor
from limpet.weights.parameters import named_parameters, values_of
from limpet.weights.record import ModelRecord


def with_task(
    matching: Matching,
    settings: Settings,
    curvature: Curvature,
    *,
    given: Mapping[str, Tensor] | None = None,
    frozen: Iterable[str] = (),
) -> Matching:
    """One more task, which ended at the `given` weights, or else at the model's."""
    model = matching.model
    if settings.anchors == "each":  # older anchors stay, and may omit the base
        matching.bases.check(all_rows=True)
    parameters = named_parameters(model) | matching.parameters
    names = {parameter: name for name, parameter in parameters.items()}
    adapted = adapted_weights(model, settings.adapters)
    shards = {}
    if (sharding := Sharding.of(model)) is not None:
        shards = {name: sharding.shard(parameter) for name, parameter in parameters.items()}
        with torch.inference_mode(False):
            adapted, originals = with_full_factors(adapted, sharding)
        names |= {copy: names[factor] for copy, factor in originals.items()}

    def anchor_of(name: str, term: Term) -> Anchor:
        parameter = parameters[name]
        if given is not None and name in given:
            return Anchor(given[name].clone())
        frozen_base = parameter in adapted and not parameter.requires_grad
        copy = not is_quantised(parameter) and (term.copies_base or not frozen_base)
        anchor = Anchor.at(values_of(model, name), adapted.get(parameter, ()), names, copy=copy)
        _require_finite(name, anchor.tensors)
        if shards:
            return with_moved_adapters(anchor, name, shards[name], shards[name].cut_copy)
        return anchor

    with torch.inference_mode(False), torch.no_grad():
        weights = {name: placeholder(local(parameter)) for name, parameter in parameters.items()}
        state = replace(matching.state, shards=shards).after(
            curvature,
            weights,
            anchor_of,
            decay=settings.decay,
            anchors=settings.anchors,
            frozen=frozen,
        )
        if given is None:  # or else the expert is not the present model
            anchors = (pair for held in state.held for pair in held.anchors.items())
            bases = {name for name, anchor in anchors if not anchor.copied and not shards}
            state = replace(state, record=ModelRecord.of(model, state.shapes, sorted(bases)))
    return Matching(model, state, matching.selection).current()


def _require_finite(name: str, tensors: Iterable[Tensor]) -> None:
    if not all(map(all_finite, tensors)):
        raise NotFiniteError(
            f"The parameter {name!r} holds NaN or infinity, so it cannot be an anchor. "
            "Training has diverged: lower the learning rate or the strength."
        )


def values_at_anchors(matching: Matching, adapted: Adapted) -> list[tuple[Tensor, Tensor]]:
    """See `anchor_values`."""
    names = {parameter: name for name, parameter in named_parameters(matching.model).items()}
    anchors = {name: each for held in matching.state.held for name, each in held.anchors.items()}
    values: dict[Tensor, Tensor] = {}
    for name, anchor in anchors.items():
        parameter = matching.parameters[name]
        if anchor.copied and anchor.values is not None:
            values[parameter] = anchor.values
        if shard := matching.state.shards.get(name):
            anchor = with_moved_adapters(anchor, name, shard, shard.join)
        past = {adapter.names: adapter for adapter in anchor.adapters}
        for adapter in adapted.get(parameter, ()):
            if (old := past.get((names[adapter.up], names[adapter.down]))) is not None:
                values[adapter.up] = shard_for(adapter.up, old.up * (old.scale / adapter.scale))
                values[adapter.down] = shard_for(adapter.down, old.down)
            else:
                factor = adapter.up if adapter.up.requires_grad else adapter.down
                values[factor] = torch.zeros_like(local(factor))
    return [
        (local(parameter), value) for parameter, value in values.items() if parameter.requires_grad
    ]
