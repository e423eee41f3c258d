"""Reading the state of a `Budget` that limpet 0.2 wrote."""

import math
from collections.abc import Mapping
from typing import Any

from limpet.limit.controller import FIRST, RANGE

_FIRST_MULTIPLIER, _IDLE, _DISTILLED_SHARE = 0.5, -6.0, 0.25


def budget_values(stored: Mapping[str, Any], *, distils: bool) -> Mapping[str, Any]:
    """Today's header, with the stored strength or, without a penalty, distillation's weight."""
    if "steering" not in stored:
        return stored
    old, clock = stored["steering"], stored["clock"]
    integral = None
    if old["engaged"] and old["level"] > _IDLE:
        first = _FIRST_MULTIPLIER * (_DISTILLED_SHARE if distils else 1)
        integral = min(old["level"] + math.log(first / FIRST), RANGE)
    progress = {
        "steps": clock["steps"],
        "measured_at": clock["last"],
        "distilled": math.floor(clock["steps"] * stored["pace"]),
        "unit": old["unit"],
        "quadratic": old["quadratic"],
        "history": clock["history"],
    }
    controller = {"ratio": 0.0 if integral is None else 1.0, "integral": integral, "age": 2.0}
    return {"controller": controller, "progress": progress, "pace": stored["pace"]}
