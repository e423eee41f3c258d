"""Checks and readings that every trainer needs of a penalty."""

from typing import Any

import torch
from torch import nn

from limpet import Penalty
from limpet.distributed.processes import world_group
from limpet.errors import BadTypeError, BadValueError


def require_penalty(penalty: Any) -> Penalty:
    if not isinstance(penalty, Penalty):
        raise BadTypeError(f"`penalty` must be a limpet.Penalty, but got {type(penalty).__name__}.")
    return penalty


def require_trained_model(penalty: Penalty, model: nn.Module) -> None:
    """A penalty on a model that nobody trains would stay zero."""
    if not set(penalty.model.parameters()) <= set(model.parameters()):
        raise BadValueError(
            "The penalty belongs to another model than the one that is trained. Create it on the "
            "trainer's own model, and `load` a saved state into it if the model is a copy."
        )


def current_value(penalty: Penalty) -> float:
    with torch.no_grad():
        return float(penalty())


def whole_group(processes: int) -> Any:
    """The group of a trainer's processes, if they are running."""
    return world_group() if processes > 1 else None
