"""Finding the least fraction of the projection that brings every kind within its limit."""

import math
from collections.abc import Callable, Mapping

_AIM, _CLOSE_ENOUGH = 0.95, 0.88
_SLOPE = 0.9  # until two points tell better, the drift falls about as this power of λ
_STEEPEST = 2.0
_LEAST_MOVE = 0.2  # of log λ; a smaller one is lost in the rounding of 16-bit models
_SHORT_MOVE, _LONGEST_MOVE, _TRIES = 0.7, 2.0, 6


def search(
    move_to: Callable[[float], None],
    excesses: Mapping[str, Callable[[], float]],
    start: float,
    *,
    roughly: bool = False,
) -> tuple[float, str]:
    """The fraction, at which it leaves the weights, and the kind that binds there.

    Each of `excesses` measures a drift over what it may be. The secant method runs on the
    logarithms of that and of λ. If it finds no fraction within, the result is 1. `roughly`, it
    ends on its first short move, and does not measure where that leads.
    """
    over: tuple[float, float] | None = None
    within: tuple[float, float] | None = None
    place, latest = math.log(start / (1 - start)), dict.fromkeys(excesses, math.inf)
    measured_at, fraction, result = dict.fromkeys(excesses, place), start, None
    for _ in range(_TRIES):
        move_to(fraction)
        for name, excess in excesses.items():
            # A kind that is far under its limit stays so, unless λ has fallen much since.
            if latest[name] * math.exp(_STEEPEST * max(measured_at[name] - place, 0)) > 0.7:
                latest[name], measured_at[name] = max(excess(), 1e-9), place
        binding = max(latest, key=latest.__getitem__)
        point = place, math.log(latest[binding] / _AIM)
        last = over or within
        slope = _SLOPE if last is None else (last[1] - point[1]) / (place - last[0] or 1)
        if latest[binding] > 1:
            over = point
        else:
            within, result = point, (fraction, binding)
            if latest[binding] >= _CLOSE_ENOUGH:
                break
        if over and within:
            if abs(within[0] - over[0]) < 1.25 * _LEAST_MOVE:
                break
            part = min(max(over[1] / (over[1] - within[1]), 0.15), 0.85)
            place = over[0] + part * (within[0] - over[0])
        else:
            move = min(max(abs(point[1]) / max(slope, 0.3), _LEAST_MOVE), _LONGEST_MOVE)
            place += math.copysign(move, point[1])
        fraction = 1 / (1 + math.exp(-place))
        if roughly and abs(place - point[0]) < _SHORT_MOVE:
            result = fraction, binding
            break
    result = result or (1.0, binding)
    move_to(result[0])
    return result


def loosened(fraction: float, factor: float) -> float:
    """The fraction whose λ is smaller by that factor."""
    return fraction / (fraction + factor * (1 - fraction))
