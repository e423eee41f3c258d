"""The rule that turns measured drifts into a limit's Lagrange multiplier λ.

λ is zero until the drift nears its target, a little under the limit. It then keeps its first value
for one response time, since a new task's first steps push the drift far above where it settles.
From that peak, the set point falls to the target, by half in each response time. Proportional-
integral feedback on log λ, with both gains 1, raises λ while the drift is over the set point, and
lowers it while the drift is under the target. Once λ has found its scale, the integral lowers it
at a quarter of that rate, so that the drift does not oscillate.
"""

import math
from dataclasses import dataclass

TARGET = 0.85
"""As a share of the limit. The margin covers the noise of training."""
FIRST = 0.04
"""Over the root of the limit, as a gain that is linear in the weights would need."""
RESPONSE_STEPS = 8.0
"""How long an optimizer with momentum takes to respond."""
SEARCH = 8.0
"""The response times in which λ finds its scale. A planned run has at least as many."""
SPAN = 4.0
"""λ starts at this factor under the target, and no error counts as more than this factor."""
RANGE = 8.0
"""The integral stays within this of zero, and λ is zero at its lower end."""


@dataclass
class Controller:
    response: float = RESPONSE_STEPS
    first: float = 1.0
    """Multiplies λ's first value."""
    ratio: float = 0.0
    """The moving average of drift / target, over half a response time."""
    integral: float | None = None
    """None until the feedback starts."""
    age: float = 0.0
    """The response times since it did."""
    set_point: float = 1.0
    """For `ratio`."""
    ceiling: float = RANGE
    share: float = 1.0
    """Multiplies `pace`."""

    @classmethod
    def for_run(cls, steps: int | None, first: float) -> "Controller":
        """A short run needs a faster response, to reach the target before it ends.

        A long one averages distillation's noise over more steps, and so needs down to half as much.
        """
        if steps is None:
            return cls(first=first)
        share = min(max(math.sqrt(SEARCH * RESPONSE_STEPS / steps), 0.5), 1)
        return cls(min(RESPONSE_STEPS, max(steps / SEARCH, 2)), first, share=share)

    def multiplier(self, limit: float) -> float:
        """What a nat of drift costs, in nats of loss."""
        if self.integral is None or self.integral <= -RANGE:
            return 0.0
        return FIRST / math.sqrt(limit) * math.exp(self.integral + self._error)

    def pace(self) -> float:
        """The share of a kind's usual examples to distil on, each with that much more weight.

        It follows the drift. Once λ has found its scale, a small λ needs fewer too, for the noise
        that it adds to the gradient is small. A large one gets more than a long run's `share`:
        clipping and Adam scale its gradient down, so it acts only through more frequent steps.
        """
        weight = math.exp((self.integral or 0) + self._error) / SPAN if self.age > SEARCH else 1
        share = min(max(self.share, weight / SPAN**2), 1)
        return share * max(self.ratio * min(weight, 1), 1 / SPAN)

    def update(self, drift: float, limit: float, steps: int, *, may_rise: bool = True) -> None:
        """With a measurement that was taken `steps` after the last."""
        time = steps / self.response
        ratio = min(drift / (TARGET * limit), 2 * SPAN * self.set_point)  # an outlier counts less
        self.ratio += (ratio - self.ratio) * -math.expm1(-2 * time)
        if self.integral is None:
            self.integral = math.log(self.first) if self.ratio > 1 / SPAN else None
            return
        self.age += time
        if self.age <= 1:
            self.set_point = min(max(self.set_point, self.ratio), SPAN**2)
            return
        self.set_point = max(self.set_point / 2**time, 1.0)
        ceiling = self.ceiling if may_rise else min(self.integral, self.ceiling)
        gain = 1.0 if self.age <= SEARCH or self._error > 0 else 1 / SPAN
        self.integral = min(max(self.integral + gain * min(time, 1) * self._error, -RANGE), ceiling)

    @property
    def _error(self) -> float:
        if self.age <= 1:
            return 0.0
        error = self.ratio / min(max(self.ratio, 1.0), self.set_point)
        return math.log(min(max(error, 1 / SPAN), SPAN))
