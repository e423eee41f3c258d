"""Moving the weights back along the line to their anchors, until the drift is within a limit."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from limpet.errors import NotFiniteError
from limpet.support.precision import widen

_AIM, _CLOSE_ENOUGH = 0.97, 0.9
_TRIES = 10


class Line:
    """From the anchors, at 0, to the present weights, at 1."""

    def __init__(self, way_back: Sequence[tuple[Tensor, Tensor]]) -> None:
        self._ends = [(_held_part(parameter, anchor), anchor) for parameter, anchor in way_back]
        self._trained = [weights.to("cpu", copy=True) for weights, _ in self._ends]

    def move_to(self, share: float) -> None:
        for (weights, anchor), trained in zip(self._ends, self._trained, strict=True):
            end = widen(trained.to(weights.device))
            weights.copy_(end if share == 1 else anchor.to(end).lerp(end, share))


def _held_part(parameter: Tensor, anchor: Tensor) -> Tensor:
    """A parameter that has grown is held on its old part."""
    if parameter.shape == anchor.shape:
        return parameter.detach()
    return parameter.detach()[tuple(map(slice, anchor.shape))]


def retreat(
    line: Line, measure: Callable[[], float], drift: float, limit: float
) -> tuple[float, float]:
    """The share of the change that is kept, and the drift there: within the limit, or that at 0.

    The drift's root is nearly linear in the share, so the first guess is usually the last.
    """

    def at(share: float) -> tuple[float, float]:
        with torch.inference_mode(False), torch.no_grad():
            line.move_to(share)
        try:
            return share, measure()
        except NotFiniteError:
            return share, math.inf

    within, beyond, found = (0.0, 0.0), (1.0, drift), False
    for tries in range(_TRIES):
        if tries == 2 and not found:
            within, found = at(0.0), True
            if within[1] > limit:
                break
        low, high = math.sqrt(within[1]), math.sqrt(beyond[1])
        part = (math.sqrt(_AIM * limit) - low) / (high - low)
        part = part if tries < 3 and part > 0 else min(max(part, 0.2), 0.8)
        tried = at(within[0] + part * (beyond[0] - within[0]))
        if tried[1] > limit:
            beyond = tried
        elif tried[1] >= _CLOSE_ENOUGH * limit:
            return tried
        else:
            within, found = tried, True
    with torch.inference_mode(False), torch.no_grad():
        line.move_to(within[0])
    return within
