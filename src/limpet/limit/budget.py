"""One limit on one drift: when to measure, when to distil, and a penalty's strength."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from limpet.distributed.fsdp import is_sharded
from limpet.distributed.processes import Processes
from limpet.distributed.replicas import replicas_of
from limpet.drift import Drift
from limpet.errors import BadTypeError, BadValueError, NotFiniteError
from limpet.limit import migration
from limpet.limit.controller import SPAN, Controller
from limpet.limit.pull_back import pull_back
from limpet.penalty import Penalty, anchor_values, unit_value
from limpet.support import headers
from limpet.support.arguments import check_count, check_number

# The least that a measurement reads beside a penalty.
_SUBSAMPLE_EXAMPLES, _SUBSAMPLE_PREDICTIONS = 4, 256
_MOST_STEPS_BETWEEN = 32
_PENALTY_WEIGHT = 4  # against distillation, which is noisy and so starts lower


class Measurement(NamedTuple):
    """The drift after a number of steps, and the strength or multiplier that was set from it."""

    step: int
    drift: float
    strength: float


@dataclass
class _Progress:
    steps: int = 0
    measured_at: int = 0
    measured: int = 0
    """Held-out examples read so far."""
    distilled: int = 0
    """The teacher's examples trained on so far."""
    owed: float = 0.0
    """Examples that the pace has asked for, and that have not been trained on."""
    unit: float = 0.0
    """The strength at which the penalty's value equalled the drift."""
    quadratic: float = 0.0
    """The penalty's value at strength 1, at the last measurement."""
    history: list[Measurement] = field(default_factory=list)


class Budget:
    """Keeps one drift within a limit, by feedback on the limit's Lagrange multiplier λ.

        minimise the loss, subject to drift() ≤ limit

    λ weighs distillation on `teacher`, and sets the strength of `penalty`. It is zero until the
    drift nears the limit, so a loose limit changes nothing, and the strength that the penalty had
    does not matter. `DriftLimit` is made of one `Budget` for each kind of input.

    Args:
        penalty: A consolidated `Penalty`, or `None` to keep the limit by distillation alone.
        drift: A `Drift` of the same model, on inputs that the penalty was not measured on.
        limit: In nats a prediction.
        every: Steps between measurements of a few hundred of `drift`'s predictions. By default
            they are frequent at first, and rare while the drift is far under the limit. The
            teacher's examples serve as measurements too, when they are first trained on.
        teacher: A second `Drift`, on other inputs, for `loss` to distil on.
        pace: How many of the teacher's examples a step takes; 0.5 is one at every other step. It
            takes fewer while the drift is under the limit, and up to twice as many while over.
        steps: The planned optimizer steps. A run of fewer than 64 gets faster feedback.
        first: Multiplies the first value of λ.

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
        penalty: Penalty | None,
        drift: Drift,
        *,
        limit: float,
        every: int | None = None,
        teacher: Drift | None = None,
        pace: float = 0.5,
        steps: int | None = None,
        first: float = 1.0,
    ) -> None:
        _check_parts(penalty, drift, teacher)
        self.penalty, self.drift, self.teacher = penalty, drift, teacher
        self._limit = check_number("limit", limit, zero=False)
        self._every = None if every is None else check_count("every", every)
        self._pace = check_number("pace", pace, zero=False)
        self._controller = Controller.for_run(
            steps and check_count("steps", steps), check_number("first", first, zero=False)
        )
        self._progress = _Progress()

    @property
    def limit(self) -> float:
        """The most drift that is allowed."""
        return self._limit

    @property
    def multiplier(self) -> float:
        """λ: what a nat of drift costs now, in nats of loss."""
        return self._controller.multiplier(self._limit)

    @property
    def strength(self) -> float:
        """What λ makes the penalty's strength, or λ itself if there is no penalty."""
        return self.multiplier * (
            1.0 if self.penalty is None else _PENALTY_WEIGHT * self._progress.unit
        )

    @property
    def history(self) -> list[Measurement]:
        """The step, the drift and the strength at each measurement, those of `finish` included."""
        return list(self._progress.history)

    @property
    def state_bytes(self) -> int:
        """The size of what the drift and the teacher hold."""
        return sum(each.state_bytes for each in self._drifts.values())

    @cached_property
    def processes(self) -> Processes:
        """Those that train the model together. Read it once training has begun."""
        given = self.drift.processes
        return given if given.size > 1 else replicas_of(self.drift.model)

    def loss(self) -> Tensor:
        """Distillation on the teacher, weighted by the feedback, to add to a step's loss.

        It is a zero without a graph if there is no teacher, or no need of it at this step.
        """
        progress, examples = self._progress, self._micro_batch
        if self.teacher is None or not self.multiplier:
            progress.owed = examples  # so that the first step with a multiplier distils
            return torch.zeros(())
        pace = min(self._pace * self._controller.pace(), examples)
        progress.owed = min(progress.owed + pace, 2 * examples - pace)
        if progress.owed < examples * (1 - 1e-9):
            return torch.zeros(())
        loss = self.teacher.loss(examples, start=progress.distilled, among=self.processes)
        progress.owed, progress.distilled = progress.owed - examples, progress.distilled + examples
        if self._measures_on_teacher and progress.steps > progress.measured_at:
            self._update(float(loss.detach()))
        return self.multiplier * examples / pace * loss

    def step(self) -> None:
        """Call it after each `optimizer.step()`. Now and then it measures and sets the strength."""
        progress = self._progress
        if not progress.steps:  # the processes' batches may differ, and their schedules must not
            schedule = self._pace, self._controller.response, progress.owed
            self._pace, self._controller.response, progress.owed = self.processes.gather(schedule)[
                0
            ]
        progress.steps += 1
        if progress.steps - progress.measured_at >= self._steps_between():
            examples = self._subsample
            drift = self.drift.measure(examples, start=progress.measured).mean
            progress.measured += examples
            self._update(drift)
        if self.penalty is not None:
            self.penalty.strength = self.strength

    def finish(self) -> float:
        """Measure the whole drift, bring it within the limit if it is not, and return it.

        The weights then move back along the line to the penalty's anchors, with a
        `PulledBackWarning` that says how far. If that and the teacher cannot reach the limit, it
        raises `OverLimitError` and leaves the weights as they were.
        """
        anchors = [] if self.penalty is None else anchor_values(self.penalty)
        reports, _ = pull_back({"": self}, anchors)
        self.record(reports[""].drift)
        return reports[""].drift

    def record(self, drift: float) -> None:
        """Add a measurement to `history`."""
        self._progress.history.append(Measurement(self._progress.steps, drift, self.strength))

    def state_dict(self, *, drifts: bool = True) -> dict[str, Any]:
        """A copy of the feedback's state, with the inputs and predictions of `drifts` if asked."""
        values = {"controller": asdict(self._controller), "progress": vars(self._progress)}
        state = headers.header("Budget", values | {"pace": self._pace})
        for role, drift in self._drifts.items() if drifts else ():
            state |= headers.nested(role, drift.state_dict())
        return state

    def load_state_dict(self, state: Mapping[str, Any], *, drifts: bool = True) -> None:
        """Go on from a `state_dict`, with its strength and pace. The limit stays this budget's."""
        with headers.reading("Budget", state) as stored:
            values = migration.budget_values(stored, self._controller, self._limit)
            controller = Controller(**values["controller"])
            progress, pace = _Progress(**values["progress"]), float(values["pace"])
            progress.history = [Measurement(*entry) for entry in progress.history]
            for role, drift in self._drifts.items() if drifts else ():
                drift.load_state_dict(headers.part(role, state))
        self._controller, self._progress, self._pace = controller, progress, pace
        for name in ("_subsample", "_unseen"):
            vars(self).pop(name, None)
        if self.penalty is not None:
            self.penalty.strength = self.strength

    @property
    def _drifts(self) -> dict[str, Drift]:
        return {"drift": self.drift} | ({"teacher": self.teacher} if self.teacher else {})

    @property
    def _micro_batch(self) -> int:
        """At the target, every other step distils on this many examples."""
        return max(1, round(2 * self._pace))

    @cached_property
    def _subsample(self) -> int:
        """How many of each process's held-out examples one measurement reads."""
        if self.penalty is None and self._every is None:
            return 2 * self._micro_batch
        sizes = self.processes.gather((self.drift.examples, self.drift.predictions))
        examples, predictions = map(sum, zip(*sizes, strict=True))
        each = max(predictions / max(examples, 1), 1)
        return math.ceil(max(_SUBSAMPLE_PREDICTIONS / each, _SUBSAMPLE_EXAMPLES) / len(sizes))

    @cached_property
    def _unseen(self) -> int:
        return min(self.processes.gather(self.teacher.examples if self.teacher else 0))

    @property
    def _measures_on_teacher(self) -> bool:
        """An example that has not been trained on yet gives an unbiased drift."""
        return self._every is None and self._progress.distilled <= self._unseen

    def _steps_between(self) -> float:
        if self._every is not None:
            return self._every
        if not self.multiplier:  # the drift has taken this long to stay small
            return min(math.ceil(self._progress.measured_at / 2), _MOST_STEPS_BETWEEN)
        if self.teacher is not None and self._measures_on_teacher:
            return 1.5 * self._controller.response / self._controller.share
        share = 1 if self.teacher is None else self._controller.share
        return self._controller.response / 2 / share / min(max(self._controller.ratio, 1), 2)

    def _update(self, drift: float) -> None:
        progress, controller = self._progress, self._controller
        if not is_sharded(self.drift.model):
            drift = sum(self.processes.gather(drift)) / self.processes.size
        if not math.isfinite(drift):
            raise NotFiniteError(
                "The drift is not finite: training diverged. Lower the learning rate."
            )
        if self.penalty is not None:
            self._follow_penalty(self.penalty, drift)
        # A penalty alone cannot hold drift that its curvature misses, as of a dead unit that wakes.
        is_seen = self.teacher is not None or drift < SPAN**2 * progress.unit * progress.quadratic
        steps = progress.steps - progress.measured_at
        controller.update(drift, self._limit, steps, may_rise=is_seen)
        progress.measured_at = progress.steps
        self.record(drift)

    def _follow_penalty(self, penalty: Penalty, drift: float) -> None:
        """Compare the penalty's value with the drift, so that the curvature's scale drops out."""
        progress, controller = self._progress, self._controller
        quadratic = sum(self.processes.gather(unit_value(penalty))) / self.processes.size
        if quadratic > 0 and (controller.integral is None or not progress.unit):
            progress.unit = drift / quadratic
        elif (controller.integral or 0) > 0 and quadratic > 30 * progress.quadratic > 0:
            # The penalty is too stiff for the optimizer's step, and more of it would diverge.
            controller.ceiling = (controller.integral or 0) - 1
        progress.quadratic = quadratic


def _check_parts(penalty: Penalty | None, drift: Drift, teacher: Drift | None) -> None:
    if not isinstance(penalty, Penalty) and (penalty is not None or teacher is None):
        raise BadTypeError(
            f"`penalty` must be a limpet.Penalty, or None beside a `teacher`, but got {penalty!r}."
        )
    drifts = {"drift": drift} | ({} if teacher is None else {"teacher": teacher})
    for name, each in drifts.items():
        if not isinstance(each, Drift):
            raise BadTypeError(f"`{name}` must be a limpet.Drift, but got {each!r}.")
        if set((penalty or drift).model.parameters()).isdisjoint(each.model.parameters()):
            raise BadValueError(f"`{name}` measures another model than the one that is held.")
    if teacher is drift:
        raise BadValueError(
            "`teacher` is the Drift that is measured, and the limit would hold on its examples "
            "alone. Give it a Drift on other inputs, such as those that were consolidated."
        )
    if penalty is not None and not penalty.tasks:
        raise BadValueError(
            "The penalty holds nothing, so no strength would keep the limit. Call "
            "`penalty.consolidate` or `penalty.load` before creating the Budget."
        )
