"""Reading the moving average of past gradients from an optimizer."""

from typing import Any

import torch
from torch import Tensor

from limpet.errors import BadTypeError, BadValueError, DegenerateError, NotFiniteError
from limpet.support.precision import widen

_REMEDY = (
    "Pass the Adam, AdamW or SGD with momentum that trained the task as "
    '`consolidate(batches, optimizer=optimizer)`, or use HessianFree("eigenvector").'
)


def unwrap_optimizer(optimizer: Any) -> Any:
    while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = optimizer.optimizer  # as Accelerate and Lightning wrap it
    return optimizer


def read_momentum(optimizer: Any, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    """Adam's first moment without bias correction, or SGD's buffer rescaled to an average."""
    optimizer = unwrap_optimizer(optimizer)
    if not isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW | torch.optim.SGD):
        found = "no optimizer" if optimizer is None else type(optimizer).__name__
        raise (BadValueError if optimizer is None else BadTypeError)(
            f'HessianFree("momentum") reads the momentum from an optimizer, but got {found}. '
            + _REMEDY
        )
    groups = {p: group for group in optimizer.param_groups for p in group["params"]}
    momentum = {}
    for name, parameter in parameters.items():
        if parameter in groups:
            average = _average(optimizer, groups[parameter], optimizer.state.get(parameter, {}))
            if average is not None:
                momentum[name] = average.to(parameter.device)
    if not any(values.any() for values in momentum.values()):
        raise DegenerateError(
            "The optimizer's momentum is zero or missing for every parameter, so it gives no "
            "direction. Consolidate after training and before resetting the optimizer. " + _REMEDY
        )
    if not all(values.isfinite().all() for values in momentum.values()):
        raise NotFiniteError(
            "The optimizer's momentum holds NaN or infinity: training has diverged."
        )
    return momentum


def _average(optimizer: Any, group: dict[str, Any], state: dict[str, Any]) -> Tensor | None:
    if not isinstance(optimizer, torch.optim.SGD):
        return widen(state["exp_avg"].detach()) if "exp_avg" in state else None
    if not 0 < group["momentum"] < 1 or group["dampening"] == 1:
        raise BadValueError(
            f"SGD with momentum={group['momentum']} and dampening={group['dampening']} keeps no "
            "average of its gradients. " + _REMEDY
        )
    if (buffer := state.get("momentum_buffer")) is None:
        return None
    return widen(buffer.detach().to_dense()) * ((1 - group["momentum"]) / (1 - group["dampening"]))
