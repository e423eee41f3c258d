"""Measuring a sharded model: whole where it fits, and else some units a pass over the data."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from limpet.data.batches import Batch
from limpet.distributed.fsdp import Shard, Sharding, Unit, local
from limpet.distributed.gathering import gathered, room
from limpet.distributed.processes import Processes
from limpet.errors import UnsupportedError
from limpet.estimators.base import Estimator
from limpet.estimators.calibration import beside_fisher, scaled_to_fisher
from limpet.support.precision import wide_dtype
from limpet.task import Task, cut_off_error, open_task
from limpet.terms import Curvature
from limpet.terms.sharded import shard_term
from limpet.weights.parameters import named_parameters

# Beside a measured weight stand its sums, a probe's gradient, and one example's.
_COPIES_WHILE_MEASURED = 3


@dataclass(frozen=True)
class Stage:
    units: list[Unit]
    names: list[str]
    """The parameters that it measures."""


def plan_stages(
    sharding: Sharding,
    parameters: Mapping[str, Tensor],
    estimator: Estimator | None,
    gather: str,
    processes: Processes,
) -> list[Stage]:
    processes.require_same({"`gather`": gather}, "Give each the same.")
    everything = [Stage(sharding.units, list(parameters))]
    if estimator is not None and not estimator.separable:
        if gather == "units":
            raise UnsupportedError(
                f"{type(estimator).__name__} measures all weights together, so it cannot go one "
                'unit at a time. Pass gather="model", or use a Fisher.'
            )
        return everything
    measured = set(parameters.values())

    def cost(unit: Unit) -> int:
        sums = (p.numel() * wide_dtype(p).itemsize for p in unit.parameters if p in measured)
        weights = (p.numel() * p.dtype.itemsize for p in unit.parameters)
        return sum(weights) + _COPIES_WHILE_MEASURED * sum(sums)

    budget = room(sharding, processes) if gather == "auto" else 0
    if gather == "model" or sum(map(cost, sharding.units)) <= budget:
        return everything
    groups: list[list[Unit]] = []
    for unit in (unit for unit in sharding.units if not measured.isdisjoint(unit.parameters)):
        # Half the room is left for the units that pass by, and for activations.
        if groups and sum(map(cost, [*groups[-1], unit])) <= budget / 2:
            groups[-1].append(unit)
        else:
            groups.append([unit])
    places = {p: at for at, units in enumerate(groups) for unit in units for p in unit.parameters}
    return [
        Stage(units, [name for name, p in parameters.items() if places.get(p, 0) == at])
        for at, units in enumerate(groups or [[]])
    ]


def measure_in_stages(
    model: nn.Module,
    sharding: Sharding,
    stages: list[Stage],
    parameters: Mapping[str, Tensor],
    recipe: Callable[[Task], Curvature] | Curvature,
    batches: Iterable[Batch] | None,
    processes: Processes,
    *,
    calibrate: bool,
    optimizer: Any,
    **options: Any,
) -> tuple[Curvature, list[str]]:
    """This process's part of the curvature, and the frozen parameters in use.

    A recipe that is a curvature already is such a part, and is only calibrated.
    """
    named = named_parameters(model)
    shards = {name: sharding.shard(parameter) for name, parameter in named.items()}
    measure = (lambda _: Curvature([])) if isinstance(recipe, Curvature) else recipe
    if len(stages) > 1 and isinstance(batches, Iterator):
        batches = list(batches)
    generator = options.get("generator")
    draws = generator.get_state() if isinstance(generator, torch.Generator) else None
    parts: list[Curvature] = []
    wanted, kind, frozen = 0.0, "", list[str]()

    def measured(stage: Stage) -> Curvature:
        nonlocal wanted, kind, frozen
        with gathered(sharding, processes, stage.units) as stand_ins:
            for parameter in parameters.values():  # or an unused unit would look cut off
                if parameter in stand_ins:
                    stand_ins[parameter].requires_grad_()
            own = {name: stand_ins.get(parameters[name], parameters[name]) for name in stage.names}
            twin = _with_whole_momentum(optimizer, sharding, stand_ins)
            with open_task(model, own, batches, processes, optimizer=twin, **options) as task:
                if calibrate:
                    whole, trace, kind = beside_fisher(measure, task)
                    wanted += processes.gather(trace)[0]
                else:
                    whole = measure(task)
                frozen = task.frozen_in_use()
        return replace(whole, terms=[shard_term(term, shards) for term in whole.terms])

    for stage in stages:
        if generator is not None and draws is not None:
            generator.set_state(draws)  # every stage sees the same subset
        parts.append(measured(stage))
    curvature = recipe if isinstance(recipe, Curvature) else _together(parts, parameters)
    if calibrate:
        curvature = scaled_to_fisher(curvature, _trace(curvature, shards, processes), wanted, kind)
    return curvature, frozen


def _together(parts: list[Curvature], names: Iterable[str]) -> Curvature:
    terms = [term for part in parts for term in part.terms]
    if not terms:
        raise cut_off_error()
    treatments = {name: words for part in parts for name, words in part.treatments.items()}
    return Curvature(terms, parts[0].summary, {name: treatments[name] for name in names})


def _trace(curvature: Curvature, shards: Mapping[str, Shard], processes: Processes) -> float:
    diagonals = (pair for term in curvature.terms for pair in term.diagonal().items())
    own = sum(float(values.sum()) for name, values in diagonals if shards[name].is_first_copy)
    return sum(processes.gather(own))


def _with_whole_momentum(
    optimizer: Any, sharding: Sharding, stand_ins: Mapping[Tensor, Tensor]
) -> Any:
    """A twin of the optimizer, as if it had trained the stand-ins. It is only to be read."""
    while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = optimizer.optimizer  # as Accelerate and Lightning wrap it
    if not isinstance(optimizer, torch.optim.Optimizer):
        return optimizer
    twin = copy.copy(optimizer)
    twin.param_groups, twin.state = [], defaultdict(dict)
    for group in optimizer.param_groups:
        twin.param_groups.append(group | {"params": [stand_ins.get(p, p) for p in group["params"]]})
        for parameter in group["params"]:
            shard, state = sharding.shard(parameter), optimizer.state.get(parameter, {})
            twin.state[stand_ins.get(parameter, parameter)] = {
                key: shard.join(local(state[key]))
                for key in ("exp_avg", "momentum_buffer")
                if state.get(key) is not None
            }
    return twin
