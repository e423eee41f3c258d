"""Checks of the numbers and options that users pass."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from limpet.errors import BadTypeError, BadValueError


def check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        listed = ", ".join(map(repr, choices))
        raise BadValueError(f"`{name}` must be one of {listed}, but got {value!r}.")


def check_count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise BadTypeError(f"`{name}` must be an integer, but got {value!r}.")
    if int(value) < 1:
        raise BadValueError(f"`{name}` must be at least 1, but got {value}.")
    return int(value)


def check_number(name: str, value: Any, *, zero: bool = True, most: float = math.inf) -> float:
    """A finite number from zero (or just above) to `most`."""
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise BadTypeError(f"`{name}` must be a number, but got {value!r}.")
    number = float(value)
    if not (math.isfinite(number) and 0 <= number <= most and (zero or number > 0)):
        bounds = "non-negative" if zero else "positive"
        bounds += "" if most == math.inf else f", at most {most:g}"
        raise BadValueError(f"`{name}` must be finite and {bounds}, but got {value}.")
    return number


def is_array(value: Any) -> bool:
    """Whether it is a tensor or a NumPy array with at least one axis."""
    axes: int = getattr(value, "ndim", 0)
    return axes > 0
