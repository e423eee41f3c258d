"""Bringing weights that training left over a limit back within it."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from limpet.distributed.deepspeed import partitioned, update_partitions
from limpet.distributed.fsdp import local, sharded_parameters
from limpet.distributed.processes import Processes
from limpet.distributed.replicas import average_gradients, broadcast_weights
from limpet.drift import KindReport
from limpet.drift.summary import Decode
from limpet.errors import NotFiniteError, OverLimitError, PulledBackWarning
from limpet.limit.anchor import editing, leading_part
from limpet.limit.projection import Projection
from limpet.support.precision import widen
from limpet.weights.statistics import layers_with_statistics

if TYPE_CHECKING:
    from limpet.limit.budget import Budget

_AIM, _CLOSE_ENOUGH = 0.97, 0.9
_TRIES = 10
_WORTH_PROJECTING = 1.5  # times the limit
_LEAST_PROJECTED = 0.05
_LARGEST_MARGIN = 1 / 3
_ROUNDS, _STEPS_A_ROUND = 16, 4
_NEGLIGIBLE_LOGIT = -20.0

Reports = dict[str, KindReport]
Anchors = Sequence[tuple[Tensor, Tensor]]
"""This process's part of each parameter, with the values to move it towards."""


def pull_back(
    budgets: Mapping[str, "Budget"],
    anchors: Anchors,
    *,
    projection: Callable[[], Projection] | None = None,
    margin: bool = False,
    tolerated: float = 0.0,
    decoders: Mapping[str, Decode | None] | None = None,
) -> tuple[Reports, str | None]:
    """Each kind's report once all are within their limits, and what was done to get there.

    The weights are interpolated towards the anchors or, for a long move, follow the `projection`,
    which spares the new task. Where the anchors are over a limit too, or near it, as in a
    second fine-tune, steps of distillation find a point to interpolate towards. With
    `margin`, the drift stays a standard error under the limit. A move of more than `tolerated` of
    the way warns.
    """
    kinds = _Kinds(budgets, margin, decoders or {})
    reached = kinds.measure()
    if (excess := kinds.excess(reached)) <= 1:
        return reached, None
    worst = max(reached, key=lambda name: kinds.excess({name: reached[name]}))
    line: _Path
    if projection is not None and excess > _WORTH_PROJECTING:
        line, towards = _Projected(kinds, projection()), "back to where they began, by projection"
    else:
        line, towards = _Line(kinds, anchors), "back to where they began"
    with line.undone_by_error():
        share, reports = _search(line, excess)
    if isinstance(line, _Projected) and share < _LEAST_PROJECTED:
        # The new task's inputs are those that drift, so the projection spares nothing.
        line.move_to(1)
        line, towards = _Line(kinds, anchors), "back to where they began"
        with line.undone_by_error():
            share, reports = _search(line, excess)
    with line.undone_by_error():
        is_within = kinds.excess(reports) <= 1
        if not is_within or _lacks_room(line, share, excess):
            line.move_to(1)
            if (descent := _descent(kinds)) is not None:
                with descent.undone_by_error():
                    share, reports = _search(descent, excess)
                towards = "to a point that distillation found"
            elif is_within:
                line.move_to(share)
            else:
                raise _out_of_reach(kinds, reached[worst], worst)
    message = (
        f"The drift had reached {_described(reached[worst], worst)}. The weights were moved "
        f"{1 - share:.1%} of the way {towards}, and it is now {reports[worst].drift:.3g}."
    )
    if 1 - share > tolerated:
        warnings.warn(message, PulledBackWarning, stacklevel=3)
    return reports, message


def measure(budgets: Mapping[str, "Budget"], decoders: Mapping[str, Decode | None]) -> Reports:
    return {
        name: budget.drift.report(limit=budget.limit, decode=decoders.get(name))
        for name, budget in budgets.items()
    }


def _described(report: KindReport, name: str) -> str:
    kind = f" on {name!r}" if name else ""
    return f"{report.drift:.3g} ± {report.error:.2g}{kind}, for a limit of {report.limit:g}"


class _Kinds:
    def __init__(
        self, budgets: Mapping[str, "Budget"], margin: bool, decoders: Mapping[str, Decode | None]
    ) -> None:
        self.budgets, self._margin, self._decoders = budgets, margin, decoders
        first = next(iter(budgets.values()))
        self.model, self.processes = first.drift.model, first.processes

    def measure(self) -> Reports:
        """The first process's, in case they have measured other examples."""
        reports = measure(self.budgets, self._decoders)
        if not all(math.isfinite(each.drift) for each in reports.values()):
            raise NotFiniteError(
                "The drift is not finite: training diverged. Lower the learning rate."
            )
        return self.processes.gather(reports)[0]

    def excess(self, reports: Reports) -> float:
        """The largest ratio of a drift, with its margin, to its limit."""

        def ratio(name: str) -> float:
            limit, error = self.budgets[name].limit, reports[name].error
            margin = error / limit if self._margin and math.isfinite(error) else 0.0
            return reports[name].drift / limit + min(margin, _LARGEST_MARGIN)

        return max(map(ratio, reports), default=math.inf)


class _Path(ABC):
    """From weights that may be within the limits, at 0, to the present ones, at 1."""

    kinds: _Kinds

    def move_to(self, share: float) -> None:
        with editing(self.kinds.model):
            self._set(share)
        broadcast_weights(self.kinds.model, self.kinds.processes)
        update_partitions(self.kinds.model)

    @contextmanager
    def undone_by_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with editing(self.kinds.model):  # alone, for the other processes may be gone
                self._set(1)
            raise

    @abstractmethod
    def _set(self, share: float) -> None: ...


class _Line(_Path):
    def __init__(self, kinds: _Kinds, anchors: Anchors) -> None:
        self.kinds = kinds
        self._ends = [(leading_part(weights, anchor), anchor) for weights, anchor in anchors]
        self._trained = [weights.to("cpu", copy=True) for weights, _ in self._ends]
        grown = [w.detach()[len(a) :] for w, a in anchors if w.ndim == 1 and len(w) > len(a)]
        self._new_biases = [(bias, bias.clone()) for bias in grown]

    def _set(self, share: float) -> None:
        for (weights, anchor), trained in zip(self._ends, self._trained, strict=True):
            end = widen(trained.to(weights.device))
            weights.copy_(end if share == 1 else anchor.to(end).lerp(end, share))
        # A new class's probability falls with the square of the share, as the other drift does.
        for bias, trained in self._new_biases:
            bias.copy_(trained + (2 * math.log(share) if share else _NEGLIGIBLE_LOGIT))


class _Projected(_Path):
    def __init__(self, kinds: _Kinds, projection: Projection) -> None:
        self.kinds, self._projection = kinds, projection

    def _set(self, share: float) -> None:
        self._projection.move_to(1 - share)


def _search(line: _Path, excess: float) -> tuple[float, Reports]:
    """The share of the change that is kept, and the reports there: within the limits, or at 0.

    The drift's root is nearly linear in the share, so the first guess is usually the last.
    """

    def at(share: float) -> tuple[float, float, Reports]:
        line.move_to(share)
        try:
            reports = line.kinds.measure()
        except NotFiniteError:
            reports = {}
        return share, line.kinds.excess(reports), reports

    within, beyond = (0.0, 0.0, Reports()), (1.0, excess, Reports())
    for tries in range(_TRIES):
        if tries == 2 and not within[2]:
            within = at(0.0)
            if within[1] > 1:
                break
        low, high = math.sqrt(within[1]), math.sqrt(beyond[1])
        part = (math.sqrt(_AIM) - low) / (high - low)
        part = part if tries < 3 and part > 0 else min(max(part, 0.2), 0.8)
        tried = at(within[0] + part * (beyond[0] - within[0]))
        if tried[1] > 1:
            beyond = tried
            continue
        within = tried
        if within[1] >= _CLOSE_ENOUGH:
            break
    line.move_to(within[0])
    return within[0], within[2]


def _lacks_room(line: _Path, share: float, excess: float) -> bool:
    """Whether far more was undone than the excess calls for, because the anchors have drifted."""
    if share >= 0.5 / math.sqrt(excess):
        return False
    line.move_to(0)
    at_anchors = line.kinds.excess(line.kinds.measure())
    line.move_to(share)
    return at_anchors > 0.5


def _descent(kinds: _Kinds) -> _Line | None:
    """The line from weights within the limits, which steps of distillation alone have found."""
    parameters = [p for p in kinds.model.parameters() if p.requires_grad]
    start = _Line(kinds, [(local(p), local(p)) for p in parameters])
    gradients, found = [p.grad for p in parameters], None
    usable = all(each.teacher for each in kinds.budgets.values()) and not partitioned(kinds.model)
    try:
        for number in range(_ROUNDS if usable and parameters else 0):
            reports = kinds.measure()
            over = [each for each in reports if kinds.excess({each: reports[each]}) > _CLOSE_ENOUGH]
            if kinds.excess(reports) <= 1:
                found = [local(p).detach().to("cpu", copy=True) for p in parameters]
                break
            for step in range(number * _STEPS_A_ROUND, (number + 1) * _STEPS_A_ROUND):
                _distil(kinds, kinds.budgets[over[step % len(over)]], parameters, step)
    except NotFiniteError:
        pass
    finally:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        start.move_to(1)
    if found is None:
        return None
    return _Line(kinds, list(zip(map(local, parameters), found, strict=True)))


def _out_of_reach(kinds: _Kinds, reached: KindReport, name: str) -> OverLimitError:
    cause = (
        "Running statistics, as of batch norm, may have moved: train under "
        "`limpet.freeze_statistics(model)`."
        if layers_with_statistics(kinds.model)
        else "A weight that the limit does not hold has changed, or the model began over the "
        "limit. Change weights only by training, or raise `max_drift`."
    )
    return OverLimitError(
        f"The drift is {_described(reached, name)}, and moving the weights back does not bring it "
        f"within that. {cause} The weights are as training left them."
    )


def average_unsharded_gradients(model: nn.Module, processes: Processes) -> None:
    """After a backward pass outside DDP's. FSDP has averaged those that it shards."""
    with sharded_parameters(model):
        replicated = [p for p in model.parameters() if p.requires_grad and local(p) is p]
    if replicated and processes.size > 1:
        average_gradients(replicated, processes)


def _distil(kinds: _Kinds, budget: "Budget", parameters: Sequence[Tensor], step: int) -> None:
    """A step of Polyak's length, which would take a tenth off a linear drift."""
    assert budget.teacher is not None
    for parameter in parameters:
        parameter.grad = None
    with torch.inference_mode(False), torch.enable_grad():
        (loss := budget.teacher.loss(16, start=16 * step)).backward()
    average_unsharded_gradients(kinds.model, kinds.processes)
    moved = [(local(p), local(p.grad)) for p in parameters if p.grad is not None]
    own = sum(float(widen(gradient).square().sum()) for _, gradient in moved)
    squares = kinds.processes.gather(own)
    square = own if all(local(p) is p for p in parameters) else sum(squares)
    length = kinds.processes.gather(float(loss.detach()))[0] / 10 / max(square, 1e-30)
    with editing(kinds.model):
        for weights, gradient in moved:
            weights.sub_(gradient, alpha=length)
