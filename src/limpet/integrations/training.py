"""What every trainer must do with a penalty, apart from applying it."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from limpet import Penalty
from limpet.distributed.processes import world_group
from limpet.errors import BadTypeError, BadValueError, MismatchError
from limpet.integrations.guard import Guard


def require_penalty(penalty: Any) -> Penalty:
    if not isinstance(penalty, Penalty):
        raise BadTypeError(f"`penalty` must be a limpet.Penalty, but got {type(penalty).__name__}.")
    return penalty


def guard_for(penalty: Any, max_drift: Any) -> Guard | None:
    """Checks a trainer's two arguments, of which it needs one."""
    if penalty is None and max_drift is None:
        raise BadTypeError("Pass `max_drift=`, a limpet.Penalty as `penalty=`, or both.")
    if penalty is not None:
        require_penalty(penalty)
    return None if max_drift is None else Guard(max_drift, distils=penalty is None)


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


def resume(penalty: Penalty, load: Callable[[], None] | None, checkpoint: str) -> None:
    """Take a checkpoint's penalty, if it has one, unless that would lose a task."""
    if load is None:
        warnings.warn(
            f"{checkpoint} holds no penalty, so training resumes with {penalty!r} as it is.",
            stacklevel=3,
        )
        return
    before = copy.copy(penalty)
    load()
    if (tasks := penalty.tasks) < before.tasks:
        penalty.load_state_dict(before.state_dict())
        raise MismatchError(
            f"{checkpoint} was saved with {tasks} consolidated tasks, and resuming from it would "
            f"drop some of the penalty's {before.tasks}. Start a new task without resuming; to go "
            "back to the checkpoint, give the trainer a new penalty."
        )
