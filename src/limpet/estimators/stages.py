"""Measuring a sharded model: all at once if it fits, or else some units in each pass."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from limpet.data.batches import Batch
from limpet.distributed.fsdp import Shard, Sharding, Unit, local
from limpet.distributed.gathering import free_memory, gathered
from limpet.distributed.processes import Processes
from limpet.errors import UnsupportedError
from limpet.estimators.base import Estimator
from limpet.estimators.calibration import scaled_to_fisher, with_fisher_trace
from limpet.estimators.momentum import unwrap_optimizer
from limpet.support.precision import wide_dtype
from limpet.task import Task, cut_off_error, open_task
from limpet.terms import Curvature
from limpet.terms.sharded import shard_term
from limpet.weights.parameters import named_parameters

# A measured weight also needs its sums, a probe's gradient, and one example's gradient.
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

    free = free_memory(sharding, processes) if gather == "auto" else 0
    if gather == "model" or sum(map(cost, sharding.units)) <= free:
        return everything
    groups: list[list[Unit]] = []
    for unit in (unit for unit in sharding.units if not measured.isdisjoint(unit.parameters)):
        # Half the memory is left for units that are gathered on demand, and for activations.
        if groups and sum(map(cost, [*groups[-1], unit])) <= free / 2:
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
    source: Callable[[Task], Curvature] | Curvature,
    batches: Iterable[Batch] | None,
    processes: Processes,
    *,
    calibrate: bool,
    optimizer: Any,
    **options: Any,
) -> tuple[Curvature, list[str]]:
    """This process's shard of the curvature, and the frozen parameters in use.

    A source that is a curvature is already such a shard, and is only calibrated.
    """
    named = named_parameters(model)
    shards = {name: sharding.shard(parameter) for name, parameter in named.items()}
    measure = (lambda _: Curvature([])) if isinstance(source, Curvature) else source
    if len(stages) > 1 and isinstance(batches, Iterator):
        batches = list(batches)
    generator = options.get("generator")
    draws = generator.get_state() if isinstance(generator, torch.Generator) else None
    parts: list[Curvature] = []
    wanted, kind, frozen = 0.0, "", list[str]()

    def measured(stage: Stage) -> Curvature:
        nonlocal wanted, kind, frozen
        with gathered(sharding, processes, stage.units) as proxies:
            for parameter in parameters.values():  # or an unused unit would look cut off
                if parameter in proxies:
                    proxies[parameter].requires_grad_()
            own = {name: proxies.get(parameters[name], parameters[name]) for name in stage.names}
            view = _with_full_momentum(optimizer, sharding, proxies)
            with open_task(model, own, batches, processes, optimizer=view, **options) as task:
                if calibrate:
                    full, trace, kind = with_fisher_trace(measure, task)
                    wanted += processes.gather(trace)[0]
                else:
                    full = measure(task)
                frozen = task.frozen_in_use()
        return replace(full, terms=[shard_term(term, shards) for term in full.terms])

    for stage in stages:
        if generator is not None and draws is not None:
            generator.set_state(draws)  # every stage sees the same subset
        parts.append(measured(stage))
    curvature = source if isinstance(source, Curvature) else _together(parts, parameters)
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


def _with_full_momentum(
    optimizer: Any, sharding: Sharding, proxies: Mapping[Tensor, Tensor]
) -> Any:
    """A read-only copy of the optimizer, whose parameters are the proxies."""
    optimizer = unwrap_optimizer(optimizer)
    if not isinstance(optimizer, torch.optim.Optimizer):
        return optimizer
    view = copy.copy(optimizer)
    view.param_groups, view.state = [], defaultdict(dict)
    for group in optimizer.param_groups:
        view.param_groups.append(group | {"params": [proxies.get(p, p) for p in group["params"]]})
        for parameter in group["params"]:
            shard, state = sharding.shard(parameter), optimizer.state.get(parameter, {})
            view.state[proxies.get(parameter, parameter)] = {
                key: shard.join(local(state[key]))
                for key in ("exp_avg", "momentum_buffer")
                if state.get(key) is not None
            }
    return view
