"""The rule that turns measured drifts into the price of drift.

The price is the Lagrange multiplier of the limit: what a nat of drift costs in nats of loss. The
strength follows from it, because the penalty's value is compared with the drift when the limit is
first neared. So neither the curvature's scale nor the strength that the caller set enters.
"""

import math
from dataclasses import dataclass

AIM = 0.85
"""Of the limit. The margin covers the noise of training, so that `finish` seldom has to act."""
_NEAR = 0.4
_FIRST_PRICE = 0.5  # over the root of the limit, as for a linear gain
_IDLE, _HIGHEST = -6.0, 12.0
_LARGEST_ERROR = 1.5
_PROPORTIONAL = 0.4
_LEAST_GAIN, _MOST_GAIN = 0.5, 2.0
_STEPS_TO_RESPOND = 10
_BLOWN_UP, _RECOVERY = 30.0, 0.01
_UNSEEN = 8.0


@dataclass
class Steering:
    """Proportional-integral feedback on the price's logarithm, from that of drift over aim."""

    alone: bool
    """The price acts through the penalty, with no distillation beside it."""
    engaged: bool = False
    level: float = 0.0
    ceiling: float = _HIGHEST
    gain: float = 1.0
    error: float = 0.0
    unit: float = 0.0
    """The strength at which the penalty's value equalled the drift."""
    quadratic: float = 0.0

    def price(self, limit: float) -> float:
        if not self.engaged or self.level <= _IDLE:
            return 0.0
        return _FIRST_PRICE / math.sqrt(limit) * math.exp(self.level)

    def update(self, drift: float, limit: float, quadratic: float, steps: int) -> None:
        """`quadratic` is the penalty at strength 1, and `steps` passed since the last update."""
        if not self.engaged and drift < _NEAR * limit:
            return
        error = math.log(max(drift / (AIM * limit), 1e-9))
        error = min(max(error, -_LARGEST_ERROR), _LARGEST_ERROR)
        if not self.unit and quadratic > 0:
            self.unit = drift / quadratic
        self.ceiling = min(self.ceiling + _RECOVERY, _HIGHEST)
        if not self.engaged:
            self.engaged = True
        elif error > 0 and self.level > 0 and quadratic > _BLOWN_UP * self.quadratic > 0:
            # The pull is too stiff for the optimizer's step, and more of it would make that worse.
            self.ceiling = self.level - math.log(3)
        else:
            rise = self._rise(error, min(1, steps / _STEPS_TO_RESPOND))
            # Drift that the curvature does not see, as of a dead unit that wakes, only grows if the
            # rest is held harder.
            futile = self.alone and self.level > 0 and drift > _UNSEEN * self.unit * quadratic
            self.level += min(rise, 0) if futile else rise
        self.level = min(max(self.level, _IDLE), self.ceiling)
        self.error, self.quadratic = error, quadratic

    def _rise(self, error: float, response: float) -> float:
        # Drift answers the price weakly in some models and strongly in others.
        self.gain *= 1.4 if error * self.error > 0 else 0.5
        self.gain = min(max(self.gain, _LEAST_GAIN), _MOST_GAIN)
        gain = self.gain
        if self.level < 0:
            # Drift may be low only because it has yet to grow: let go slowly, and take hold fast.
            gain = _LEAST_GAIN if error < 0 else gain - self.level * min(error, 1)
        return gain * error * response + _PROPORTIONAL * (error - self.error)
