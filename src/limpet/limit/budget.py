"""Measuring now and then, and setting the strength."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from limpet.distributed.deepspeed import update_partitions
from limpet.drift import Drift
from limpet.errors import (
    BadTypeError,
    BadValueError,
    OverLimitError,
    PulledBackWarning,
)
from limpet.limit.controller import Steering
from limpet.limit.interpolation import Line, retreat
from limpet.penalty import Penalty
from limpet.support import headers
from limpet.support.arguments import check_count, check_number
from limpet.weights.statistics import layers_with_statistics

# A glance is the part of the drift's data that one measurement reads.
_GLANCE_PREDICTIONS, _GLANCE_EXAMPLES = 400, 7
_STEPS_A_BATCH, _MOST_STEPS = 10, 40
_FAR, _LONGER_WHEN_FAR = 0.2, 4
_DISTILLED = 0.25  # distillation's weight, as a share of the price


class Measurement(NamedTuple):
    """The drift after a number of steps, and the strength that was set from it."""

    step: int
    drift: float
    strength: float


@dataclass
class _Clock:
    steps: int = 0
    due: int = 1
    last: int = 0
    next_piece: int = 0
    history: list[Measurement] = field(default_factory=list)


class Budget:
    """Keeps forgetting within a limit, by setting a penalty's strength while the model trains.

        minimise the loss, subject to drift() ≤ limit

    The strength is zero until the drift nears the limit, so a loose limit changes nothing. From
    then on, feedback holds the drift a little under it. The strength that the penalty had does not
    matter. Each measurement reads a few hundred predictions in turn, and `finish` reads them all.

    Args:
        penalty: A consolidated `Penalty`.
        drift: A `Drift` of the same model, on inputs that the penalty was not measured on.
        limit: In nats a prediction.
        every: Steps between measurements. By default they are frequent at first, and later come
            after ten steps for each batch that they read.
        teacher: A second `Drift`, on other inputs, for `loss` to distil on.
        pace: How many of the teacher's examples a step takes; 0.5 is one at every other step.

    Example:
        >>> model, old = torch.nn.Linear(4, 3), torch.randn(2, 64, 4)
        >>> penalty = limpet.Penalty(model, limpet.KroneckerFisher(), strength=1.0)
        >>> penalty.consolidate([old[0]])
        >>> budget = limpet.Budget(penalty, limpet.Drift(model, [old[1]]), limit=0.05)
        >>> optimizer = torch.optim.SGD(model.parameters(), 0.01)
        >>> for step in range(10):
        ...     optimizer.zero_grad()
        ...     model(torch.ones(4))[0].backward()
        ...     penalty.backward()
        ...     optimizer.step()
        ...     budget.step()
        >>> budget.finish() <= 0.05
        True

    Reference: Stooke, Achiam and Abbeel, "Responsive safety in reinforcement learning by PID
    Lagrangian methods", 2020, for feedback on a multiplier.
    """

    def __init__(
        self,
        penalty: Penalty,
        drift: Drift,
        *,
        limit: float,
        every: int | None = None,
        teacher: Drift | None = None,
        pace: float = 0.5,
    ) -> None:
        _check_parts(penalty, drift, teacher)
        self.penalty, self.drift, self.teacher = penalty, drift, teacher
        self._limit = check_number("limit", limit, zero=False)
        self._every = None if every is None else check_count("every", every)
        self._pace = check_number("pace", pace, zero=False)
        self._steering = Steering(alone=teacher is None)
        self._clock = _Clock(due=self._every or 1)

    @property
    def limit(self) -> float:
        """The most drift that is allowed."""
        return self._limit

    @property
    def history(self) -> list[Measurement]:
        """The step, the drift and the strength at each measurement, those of `finish` included."""
        return list(self._clock.history)

    @property
    def state_bytes(self) -> int:
        """The size of what the drift and the teacher hold."""
        return sum(each.state_bytes for each in self._drifts.values())

    def loss(self) -> Tensor:
        """Distillation on the teacher, weighted by the feedback, to add to a step's loss.

        It is a zero without a graph if there is no teacher, or no need of it at this step.
        """
        steps, price = self._clock.steps, self._steering.price(self._limit)
        examples = math.floor((steps + 1) * self._pace) - math.floor(steps * self._pace)
        if self.teacher is None or not price or not examples:
            return torch.zeros(())
        return _DISTILLED * price * examples / self._pace * self.teacher.loss(examples)

    def step(self) -> None:
        """Call it after each `optimizer.step()`. Now and then it measures and sets the strength."""
        clock, steering = self._clock, self._steering
        if clock.steps + 1 >= clock.due:
            examples, batches = self._subsample()
            drift = self._measure(examples, clock.next_piece)
            waited, clock.last = clock.steps + 1 - clock.last, clock.steps + 1
            steering.update(drift, self._limit, self._quadratic(), waited)
            clock.next_piece += examples
            clock.due = clock.steps + 1 + self._wait(drift, batches)
            clock.history.append(Measurement(clock.steps + 1, drift, self._strength))
        clock.steps += 1
        self.penalty.strength = self._strength

    def finish(self) -> float:
        """Measure the whole drift, bring it within the limit if it is not, and return it.

        The weights then move back along the line to the penalty's anchors, with a
        `PulledBackWarning` that says how far. If even the anchors are beyond the limit, it raises
        `OverLimitError` and leaves the weights as they were.
        """
        reached = drift = self._measure()
        share = 1.0
        if reached > self._limit:
            line = Line(self.penalty._way_back())
            try:
                share, drift = retreat(line, self.drift, reached, self._limit)
                if drift > self._limit:
                    raise self._out_of_reach(reached, drift)
            except BaseException:
                line.move_to(1)
                raise
            update_partitions(self.penalty.model)
        self._clock.history.append(Measurement(self._clock.steps, drift, self.penalty.strength))
        if share < 1:
            warnings.warn(
                f"Training ended at a drift of {reached:.3g}, over the limit of {self._limit:g}. "
                f"The weights were moved {1 - share:.1%} of the way back to where they began, and "
                f"the drift is now {drift:.3g}.",
                PulledBackWarning,
                stacklevel=2,
            )
        return drift

    def state_dict(self) -> dict[str, Any]:
        """A copy of the feedback's state, with the drift's and the teacher's."""
        values: dict[str, Any] = {"steering": asdict(self._steering), "clock": vars(self._clock)}
        values |= {"strength": self.penalty.strength, "pace": self._pace}
        state = headers.header("Budget", values)
        for role, drift in self._drifts.items():
            state |= headers.nested(role, drift.state_dict())
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`, with its strength and pace. The limit stays this budget's."""
        with headers.reading("Budget", state) as values:
            steering, clock = Steering(**values["steering"]), _Clock(**values["clock"])
            clock.history = [Measurement(*entry) for entry in clock.history]
            for role, drift in self._drifts.items():
                drift.load_state_dict(headers.part(role, state))
            self.penalty.strength, self._pace = values["strength"], float(values["pace"])
        self._steering, self._clock = steering, clock

    @property
    def _drifts(self) -> dict[str, Drift]:
        return {"drift": self.drift} | ({"teacher": self.teacher} if self.teacher else {})

    @property
    def _strength(self) -> float:
        return self._steering.price(self._limit) * self._steering.unit

    def _subsample(self) -> tuple[int, int]:
        """How many examples this process reads next, and in how many batches the busiest does."""
        drift = self.drift
        predictions = _GLANCE_PREDICTIONS / max(drift.processes.gather(drift.predictions))
        shards = drift.processes.gather((drift.examples, len(drift.batches)))
        share = max(_GLANCE_EXAMPLES / max(examples for examples, _ in shards), predictions)
        batches = math.ceil(min(share, 1) * max(count for _, count in shards))
        share = batches / max(count for _, count in shards)
        return math.ceil(share * drift.examples - 1e-9), batches

    def _measure(self, examples: int | None = None, start: int = 0) -> float:
        return self.drift.measure(examples, start=start).mean

    def _quadratic(self) -> float:
        strength, self.penalty.strength = self.penalty.strength, 1.0
        try:
            with torch.no_grad():
                return self.drift.processes.gather(float(self.penalty()))[0]
        finally:
            self.penalty.strength = strength

    def _wait(self, drift: float, batches: int) -> int:
        if self._every is not None:
            return self._every
        steps, regular = self._clock.steps + 1, min(_STEPS_A_BATCH * batches, _MOST_STEPS)
        if drift < _FAR * self._limit and not self._strength:
            return min(steps, regular * _LONGER_WHEN_FAR)
        return min(math.ceil(steps / 2), regular)

    def _out_of_reach(self, reached: float, least: float) -> OverLimitError:
        cause = (
            "Running statistics, as of batch norm, may have moved: train under "
            "`limpet.freeze_statistics(model)`."
            if layers_with_statistics(self.penalty.model)
            else "Something that the penalty does not hold has changed, or the Drift was made at "
            "other weights than the anchors. Hold all that trains, and make both before training."
        )
        return OverLimitError(
            f"The drift is {reached:.3g}, and with every held weight back at its anchor it is "
            f"{least:.3g}, over the limit of {self._limit:g}. {cause} The weights are as they were."
        )


def _check_parts(penalty: Penalty, drift: Drift, teacher: Drift | None) -> None:
    if not isinstance(penalty, Penalty):
        raise BadTypeError(f"`penalty` must be a limpet.Penalty, but got {penalty!r}.")
    held = set(penalty.model.parameters())
    for name, each in (
        {"drift": drift} | ({} if teacher is None else {"teacher": teacher})
    ).items():
        if not isinstance(each, Drift):
            raise BadTypeError(f"`{name}` must be a limpet.Drift, but got {each!r}.")
        if held.isdisjoint(each.model.parameters()):
            raise BadValueError(f"`{name}` watches another model than the penalty holds.")
    if teacher is drift:
        raise BadValueError(
            "`teacher` is the Drift that is measured, and the limit would hold on its examples "
            "alone. Give it a Drift on other inputs, such as those that were consolidated."
        )
    if not penalty.tasks:
        raise BadValueError(
            "The penalty holds nothing, so no strength would keep the limit. Call "
            "`penalty.consolidate` or `penalty.load` before creating the Budget."
        )
