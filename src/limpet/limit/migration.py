"""Reading the state of a `Budget` that limpet 0.2 wrote."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from limpet.limit.controller import Controller

_FIRST_MULTIPLIER, _IDLE = 0.125, -6.0


def budget_values(stored: Mapping[str, Any], fresh: Controller, limit: float) -> Mapping[str, Any]:
    """Today's header, with the stored strength and distillation's stored weight."""
    if "steering" not in stored:
        return stored
    old, clock = stored["steering"], stored["clock"]
    controller = Controller(fresh.response)
    if old["engaged"] and old["level"] > _IDLE:
        controller = Controller(fresh.response, ratio=math.exp(old["error"]), integral=0.0, age=2.0)
        wanted = _FIRST_MULTIPLIER / math.sqrt(limit) * math.exp(old["level"])
        controller.integral = math.log(wanted / controller.multiplier(limit))
    progress = {
        "steps": clock["steps"],
        "measured_at": clock["last"],
        "distilled": math.floor(clock["steps"] * stored["pace"]),
        "unit": old["unit"],
        "quadratic": old["quadratic"],
        "history": clock["history"],
    }
    return {"controller": asdict(controller), "progress": progress, "pace": stored["pace"]}
