"""A grid over any settings: in an experiment, a list stands for the values to choose from."""

import math
from collections.abc import Mapping
from itertools import product
from typing import Any

from limpet.errors import BadValueError
from limpet.lab.methods.finding import MethodSpec
from limpet.lab.sweeps.grids import MAX_RUNS
from limpet.lab.values import Several, checked, toml_list

_LIST_VALUED = ("hidden", "damping", "other_strengths")
_NOT_COMPARABLE = ("tasks", "validation")


def grid_points(choices: Mapping[str, Any], spec: MethodSpec) -> list[dict[str, Any]]:
    """The choices, once for each combination of their listed values."""
    texts = {key for key, field in spec.options.items() if isinstance(field.default, str)}
    axes = {key: _values(key, value, is_text=key in texts) for key, value in choices.items()}
    for key, values in axes.items():
        if not values:
            raise BadValueError(f"{key} is an empty list. Give at least one value.")
        if len(values) > 1 and key in _NOT_COMPARABLE:
            raise BadValueError(
                f"{key} changes the data that runs are scored on, so it can't be chosen by their "
                "scores. Give one value, and a row of its own to each other one."
            )
    if (count := math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise BadValueError(f"Its grid has {count:,} points, past the limit of {MAX_RUNS:,} runs.")
    return [dict(zip(axes, point, strict=True)) for point in product(*axes.values())]


def _values(key: str, value: Any, *, is_text: bool) -> list[Any]:
    if key in _LIST_VALUED:  # only a list of lists is a grid
        items = toml_list(value)
        is_grid = isinstance(items, list | tuple) and any(
            isinstance(x, list | tuple) for x in items
        )
        return list(items) if is_grid else [value]
    if isinstance(value, str) and (is_text or key in ("model", "backbone")):  # may hold commas
        items = toml_list(value) if value.lstrip().startswith("[") else value
        return items if isinstance(items, list) else [value]
    return list(checked(key, Several[Any], value))
