"""Merging experts that were tuned apart from one base, by their curvature."""

import os
import warnings
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from limpet.distributed.fsdp import refuse_any_sharding
from limpet.errors import (
    BadTypeError,
    BadValueError,
    DegenerateError,
    LimpetWarning,
    NotFiniteError,
)
from limpet.merging.experts import Expert, read_expert
from limpet.merging.solving import by_layer, merged_change
from limpet.penalty import Penalty
from limpet.support.arguments import check_number
from limpet.support.precision import autocast_off, widen
from limpet.support.tensors import all_finite
from limpet.weights.parameters import require_module, select
from limpet.weights.record import running_statistics


def merge(
    model: nn.Module,
    penalties: Iterable[Penalty | str | os.PathLike[str]],
    *,
    weights: Iterable[float] | None = None,
    damping: float = 0.01,
    shrink: float = 0.75,
) -> None:
    """Overwrite a base model with one that does what each of several experts does.

    For experts `W_t` with curvatures `C_t`, and the base `W₀`, each layer's new weights solve

        Σ_t weight_t · C_t (W − W_t) + damping · c̄ · (W − W₀) = 0

    where c̄ is the mean diagonal of `Σ weight_t · C_t`. Batch norm's running statistics become the
    weighted mean of the experts'. Weights that no expert holds, and other buffers, stay the base's.
    After an error, the whole model is unchanged.

    Args:
        model: The base that the experts were tuned from. For LoRA experts, the plain model.
        penalties: A `Penalty` or a saved file for each expert, consolidated after its tuning, so
            that its anchors are the expert's weights. They may be of different estimators.
            Strengths are ignored.
        weights: How much each expert counts. Only their ratios matter.
        damping: The weight of a ridge term that pulls directions of low curvature to the base.
        shrink: How far each Kronecker output factor is first moved towards a multiple of the
            identity, from 0 to 1. A confident expert's is nearly singular.

    Example:
        >>> base, penalties = torch.nn.Linear(2, 1, bias=False), []
        >>> for weight, inputs in [([1.0, 0.0], [1.0, 0.0]), ([0.0, 3.0], [0.0, 1.0])]:
        ...     expert = torch.nn.Linear(2, 1, bias=False)
        ...     expert.weight.data = torch.tensor([weight])  # as if tuned on those inputs
        ...     penalties.append(limpet.Penalty(expert, limpet.KroneckerFisher(), strength=1.0))
        ...     penalties[-1].consolidate([torch.tensor([inputs])], likelihood=limpet.Gaussian())
        >>> limpet.merge(base, penalties, damping=0.0)
        >>> base.weight.data
        tensor([[1., 3.]])

    Reference: Matena and Raffel, "Merging models with Fisher-weighted averaging", 2022.
    """
    require_module(model)
    refuse_any_sharding(model, "Merge into a whole copy of it: saved penalties load on any.")
    sources = _listed("penalties", penalties)
    if not sources:
        raise BadValueError("`penalties` is empty. Give a Penalty or a file for each expert.")
    shares = _shares(weights, len(sources))
    damping, shrink = check_number("damping", damping), check_number("shrink", shrink, most=1)

    devices = {parameter.device.type for parameter in model.parameters()} - {"meta"}
    with torch.no_grad(), autocast_off(devices):
        experts = [read_expert(model, source, place) for place, source in enumerate(sources)]
        weighted = [(share, each) for share, each in zip(shares, experts, strict=True) if share]
        counted = [(share, held) for share, expert in weighted for held in expert.held]
        base = select(model, {name for _, held in counted for name in held.names})
        merged = {}
        for layer in by_layer(counted):
            for name, change in merged_change(layer, base, damping, shrink).items():
                merged[name] = _finite(name, (base[name] + change).to("cpu", base[name].dtype))
        _check_differs_from_base(base, merged)
        statistics = running_statistics(model)
        merged |= {name: _mean(name, own, weighted) for name, own in statistics.items()}
        _overwrite(base | statistics, merged)


def _mean(name: str, base: Tensor, weighted: list[tuple[float, Expert]]) -> Tensor:
    """As a sum of changes, so that statistics which no expert has moved stay as they are."""
    base = widen(base.cpu())
    changes = (share * (each.statistics.get(name, base) - base) for share, each in weighted)
    return base + sum(changes) / sum(share for share, _ in weighted)


def _listed(argument: str, values: object) -> list[object]:
    single = isinstance(values, str | bytes | Mapping | set) or getattr(values, "ndim", 1) == 0
    if single or not isinstance(values, Iterable):
        raise BadTypeError(
            f"`{argument}` must be a list with an entry for each expert, but got a "
            f"{type(values).__name__}."
        )
    return list(values)


def _shares(weights: Iterable[float] | None, experts: int) -> list[float]:
    if weights is None:
        return [1.0] * experts
    numbers = [check_number(f"weights[{n}]", w) for n, w in enumerate(_listed("weights", weights))]
    if len(numbers) != experts:
        raise BadValueError(
            f"There are {len(numbers)} `weights` for {experts} experts. Give one for each."
        )
    if not (largest := max(numbers)):
        raise BadValueError("All `weights` are zero, so no expert would count. Raise one.")
    return [number / largest for number in numbers]


def _finite(name: str, values: Tensor) -> Tensor:
    if not all_finite(values):
        raise NotFiniteError(
            f"The merged {name!r} does not fit in {values.dtype}. Raise `damping`, or merge into "
            "a float32 model."
        )
    return values


def _check_differs_from_base(base: Mapping[str, Tensor], merged: Mapping[str, Tensor]) -> None:
    if not merged:
        raise DegenerateError(
            "The experts' curvature is zero everywhere, so the merge would be the base. "
            "Consolidate each on data that its outputs depend on."
        )
    if all(torch.equal(values, base[name].cpu()) for name, values in merged.items()):
        warnings.warn(
            "The merge is the base: the experts' changes cancel, lie where they have no curvature, "
            "or are lost to `damping`.",
            LimpetWarning,
            stacklevel=3,
        )


def _overwrite(parameters: Mapping[str, Tensor], values: dict[str, Tensor]) -> None:
    """An interrupt is undone. `values` is emptied as it goes, which makes room for the backup."""
    old = {}
    try:
        for name in list(values):
            old[name] = parameters[name].to("cpu", copy=True)
            parameters[name].copy_(values.pop(name))
    except BaseException:
        for name, value in old.items():
            parameters[name].copy_(value)
        raise
