"""Running an estimator on a task, and checking what it returns."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from limpet.data.batches import Batch
from limpet.data.predictions import Forward
from limpet.distributed.fsdp import (
    Sharding,
    distribute_like,
    local,
    processes_of,
    sharded_parameters,
)
from limpet.distributed.gathering import GATHER_CHOICES
from limpet.distributed.processes import Processes
from limpet.estimators.base import Estimator, require_estimator
from limpet.estimators.calibration import calibrated
from limpet.estimators.diagonal_fisher import DiagonalFisher
from limpet.estimators.stages import measure_in_stages, plan_stages
from limpet.estimators.validation import validated
from limpet.likelihoods import Likelihood
from limpet.support.arguments import check_choice
from limpet.support.precision import wide_dtype
from limpet.support.quantised import placeholder
from limpet.task import Task, cut_off_error, open_task
from limpet.terms import Curvature
from limpet.weights.lora import plain_lora_adapters
from limpet.weights.parameters import require_module, select

_EXACT = DiagonalFisher()


def importance(
    model: nn.Module,
    batches: Iterable[Batch],
    estimator: Estimator = _EXACT,
    *,
    parameters: Iterable[str] | None = None,
    likelihood: Likelihood | None = None,
    forward: Forward | None = None,
    optimizer: Any = None,
    generator: torch.Generator | None = None,
    group: Any = None,
    whole_batches: bool = False,
    gather: str = "auto",
) -> dict[str, Tensor]:
    """The diagonal of a task's curvature, by parameter name: for pruning, merging or plotting.

    By default it is the exact Fisher, `mean over x of Σ_y p(y | x) (∇ log p(y | x))²`. `parameters`
    is as in `Penalty`, and the other keywords are as in `Penalty.consolidate`. The values of a
    sharded model are sharded like its weights.

    Example:
        >>> coin = torch.nn.Linear(1, 2, bias=False)
        >>> _ = torch.nn.init.zeros_(coin.weight)
        >>> limpet.importance(coin, [torch.ones(1, 1)])["weight"].flatten()
        tensor([0.2500, 0.2500])

    Reference: van de Ven, "On the computation of the Fisher information in continual learning",
    2025.
    """
    require_module(model)
    require_estimator(estimator)
    processes = processes_of(model, group)
    with sharded_parameters(model), processes.all_or_none():
        selected = select(model, parameters)
        curvature, _ = measure_model(
            model,
            selected,
            estimator,
            batches,
            processes,
            gather=gather,
            likelihood=likelihood,
            forward=forward,
            optimizer=optimizer,
            generator=generator,
            whole_batches=whole_batches,
        )
        with torch.inference_mode(False):
            diagonal = curvature.diagonal()
            for name in selected.keys() - diagonal.keys():
                weight = placeholder(local(selected[name]))
                diagonal[name] = torch.zeros_like(weight, dtype=wide_dtype(weight))
            return {
                name: distribute_like(value, diagonal[name]) for name, value in selected.items()
            }


def measure_model(
    model: nn.Module,
    parameters: dict[str, Tensor],
    source: Estimator | Curvature,
    batches: Iterable[Batch] | None,
    processes: Processes,
    *,
    calibrate: bool = False,
    gather: str = "auto",
    **options: Any,
) -> tuple[Curvature, list[str]]:
    """The curvature, or this process's shard of it, and the frozen parameters that are in use."""
    check_choice("gather", gather, GATHER_CHOICES)
    estimator = source if isinstance(source, Estimator) else None
    sharding = Sharding.of(model)

    def measure_task(task: Task) -> Curvature:
        if isinstance(source, Curvature):
            return source
        return measure(source, task, may_be_unused=sharding is not None)

    if sharding is None:
        with open_task(model, parameters, batches, processes, **options) as task:
            curvature = calibrated(measure_task, task) if calibrate else measure_task(task)
            return curvature, task.frozen_in_use()
    if estimator is None or not estimator.reads_momentum:
        options["optimizer"] = None  # or its state would be gathered
    return measure_in_stages(
        model,
        sharding,
        plan_stages(sharding, parameters, estimator, gather, processes),
        parameters,
        source if isinstance(source, Curvature) else measure_task,
        batches,
        processes,
        calibrate=calibrate,
        **options,
    )


def measure(estimator: Estimator, task: Task, *, may_be_unused: bool = False) -> Curvature:
    """The estimator's curvature, validated, with a treatment for every parameter."""
    task.processes.require_same({"the estimator": estimator.describe()}, "Give each the same one.")
    curvature = validated(estimator.estimate(task), task.parameters, type(estimator).__name__)
    if not (curvature.terms or may_be_unused):
        raise cut_off_error()
    tags, held = {}, set()
    for term in curvature.terms:
        for name, values in term.diagonal().items():
            tags[name] = term.tag
            if not values.numel() or values.max() > 0:
                held.add(name)
    zero = [name for name in tags if name not in held]
    _warn_of_fresh_adapter(zero, task)
    treatments = {
        name: curvature.treatments.get(name, tags[name])
        + ("" if name in held else "; its curvature is zero")
        if name in tags
        else "not used by the outputs"
        for name in task.parameters
    }
    return replace(curvature, treatments=treatments)


def _warn_of_fresh_adapter(zero: list[str], task: Task) -> None:
    if not zero:
        return
    for name, parameter in task.parameters.items():
        if parameter.ndim > 1 and name not in zero and not parameter.any():
            plain = {f for adapter in plain_lora_adapters(task.model) for f in adapter.factors}
            remedy = "train under `max_drift`"
            if parameter in plain:
                remedy = "protect the base weights with `Penalty(..., adapters=lora_adapters)`"
            warnings.warn(
                f"{zero[0]!r} ({len(zero)} parameters in all) has zero curvature, so nothing will "
                f"hold it, probably because {name!r} is still all zeros, as one factor of a fresh "
                f"LoRA adapter is. Consolidate after the adapter has been trained, or {remedy}.",
                stacklevel=2,
            )
            return
