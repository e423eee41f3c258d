"""The rule that turns measured drifts into a limit's Lagrange multiplier.

The multiplier is zero until the drift nears the limit. From then on its logarithm is set by
proportional-integral feedback on the error log(drift / target), where the drift is a moving
average of the measurements and the target lies a little under the limit.
"""

import math
from dataclasses import dataclass

TARGET = 0.8
"""As a share of the limit. The margin covers the noise of training."""
START = 0.25
"""The share of the target at which the feedback starts, and the least that a measurement counts."""
AVERAGED_STEPS = 3.0
PROPORTIONAL = 1.0
INTEGRAL = 0.15
"""For each step."""
RANGE = 8.0
"""The integral stays within this of its first value."""


@dataclass
class Controller:
    ratio: float = 0.0
    """The moving average of drift / target."""
    integral: float | None = None
    """None until the feedback starts."""
    ceiling: float = RANGE

    def multiplier(self, limit: float) -> float:
        """Nats of loss for a nat of drift. A gain that is linear in the weights needs 1/√limit."""
        if self.integral is None or self.integral <= -RANGE:
            return 0.0
        return FIRST * math.exp(self.integral + PROPORTIONAL * self._error) / math.sqrt(limit)

    def update(self, drift: float, limit: float, steps: int) -> None:
        """With a measurement that was taken `steps` after the last."""
        ratio = min(drift / (TARGET * limit), 2 / START)  # one outlier must not linger
        self.ratio += (ratio - self.ratio) * -math.expm1(-steps / AVERAGED_STEPS)
        if self.integral is not None:
            change = INTEGRAL * min(steps, 2 * AVERAGED_STEPS) * self._error
            self.integral = min(max(self.integral + change, -RANGE), self.ceiling)
        elif self.ratio > START:
            self.integral = 0.0

    @property
    def _error(self) -> float:
        return math.log(min(max(self.ratio, START), 1 / START))


FIRST = 0.125
