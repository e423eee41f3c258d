"""The stages of a repair."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from limpet.comparison import compare
from limpet.drift import KindReport, Report
from limpet.errors import BadValueError, UnsupportedError
from limpet.limit.keep import as_kinds
from limpet.limit.notes import how_to_loosen
from limpet.limit.projection import Projection
from limpet.repairing import steps
from limpet.repairing.kinds import Kind, Task
from limpet.repairing.search import loosened, search
from limpet.repairing.weights import Path, at_origins, find_origins
from limpet.support.arguments import check_number
from limpet.support.autocast import autocast_forward
from limpet.weights.parameters import require_module, unwrap

_LOG = logging.getLogger("limpet")
_NEW, _TOKENS = "new", 1536
_FIRST_FRACTION = 0.8
_TARGET = 0.85  # of a limit, for the search, whose examples are not those of the report
_SLACK = 2.0, 4.0  # steps start at a λ this much smaller, where less of the task is lost
_NOT_WORTH_STEPS, _KEPT = 0.003, 0.98  # shares of the task


def repair(
    tuned: nn.Module, new: Any, keep: Any, base: nn.Module | None = None, max_drift: float = 0.05
) -> Report:
    """Bring a tuned model within a limit of its base, in place, and keep what it can of its task.

    Each layer's change Δ becomes Δ N (N + λ O)⁻¹, where N and O are the second moments of its
    inputs on `new` and on `keep`, with the least λ that meets the limits. If that costs some of
    the task, a few steps of distillation follow, and are kept if they help. A LoRA adapter keeps
    its rank. A model that is within the limits stays as it is, and so does any after an error.

    Args:
        tuned: A whole model, or one with a LoRA adapter, whose base may be quantised.
        new: Batches or a `Keep` of the task that it has learned, or a dict of them by name for
            several tasks, which then count alike. They need no labels.
        keep: Batches or a `Keep`, or a dict of them by name, as `own_kinds` gives.
        base: The model before tuning. With `None` it is `tuned` with its adapters switched off.
        max_drift: In nats a prediction, for the kinds that have no limit of their own.

    Returns:
        The drift on examples that were set aside. Its notes say how much of the task's gain was
        kept, and which kind is the cause if some was lost.

    Example:
        >>> import copy
        >>> base = torch.nn.Linear(8, 3)
        >>> tuned = copy.deepcopy(base)
        >>> _ = torch.nn.init.normal_(tuned.weight)
        >>> new, old = torch.randn(2, 256, 8) * torch.eye(2).repeat_interleave(4, 1)[:, None]
        >>> limpet.repair(tuned, [new], {"old": [old]}, base).within_limit
        True

    Reference: Jin et al., "Dataless knowledge fusion by merging weights of language models",
    2023, for the closed form.
    """
    require_module(tuned)
    check_number("max_drift", max_drift, zero=False)
    if not (given := as_kinds(keep)):
        raise BadValueError("`keep` holds no kind of input on which to repair the model.")
    if not (named := new if isinstance(new, Mapping) else {_NEW: new}):
        raise BadValueError("`new` holds no task. Give batches of what the model has learned.")
    model = unwrap(tuned)
    if base is not None:
        require_module(base)
        # PEFT puts its layers into the model that it is given, which is then no longer the base.
        base = None if unwrap(base) in model.modules() else unwrap(base)
    device = next(model.parameters()).device.type
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None

    with torch.inference_mode(False), torch.enable_grad(), autocast_forward(model, autocast):
        origins, switched = find_origins(model, base)
        with at_origins(origins):
            reference = "base" if switched else "start"
            kinds = {
                name: Kind.record(model, name, replace(kind, reference=reference), max_drift)
                for name, kind in given.items()
            }
        tasks = {name: Task.record(model, name, each, kinds) for name, each in named.items()}
        if not any(kind.is_surely_over() for kind in reversed(kinds.values())):
            compared = {name: kind.for_compare() for name, kind in kinds.items()}
            if (report := compare(base, model, compared, answer_tokens=0)).within_limit:
                return replace(report, notes=["The model was within the limit, and is unchanged."])

        old = {name: kind.for_moments() for name, kind in kinds.items()}
        weights = {name: kind.weight() for name, kind in kinds.items()}
        learned = [task.keep for task in tasks.values()]
        projection = Projection(model, origins, learned, old, weights=weights, positions=_TOKENS)
        # A drift far over its limit lies in few predictions, of which steps remove more.
        slack = min(max(max(weights.values()) ** 0.5, _SLACK[0]), _SLACK[1])
        path = Path(model, projection)
        try:
            return _repaired(path, tasks, kinds, slack)
        except BaseException:
            path.correction = None
            path.move_to(0)
            raise


def _repaired(
    path: Path, tasks: Mapping[str, Task], kinds: Mapping[str, Kind], slack: float
) -> Report:
    @cache
    def reports(*place: object) -> dict[str, KindReport]:
        return {name: task.held_out.report() for name, task in tasks.items()}

    def lost() -> float:
        """The largest share of a task's divergence from the base."""
        found = reports(path.fraction, path.correction)
        return max(found[name].drift / gain for name, gain in gains.items())

    path.move_to(1)
    _require_base(kinds)
    of_base = reports()
    gains = {name: max(report.drift, 1e-9) for name, report in of_base.items()}

    _LOG.info("Projecting the change away from the kept inputs")
    excesses = {n: lambda k=k: k.estimate() / (_TARGET * k.limit) for n, k in kinds.items()}
    fraction, binding = search(path.move_to, excesses, _FIRST_FRACTION, roughly=True)
    verified = None
    if (without_steps := lost()) > _NOT_WORTH_STEPS:
        path.move_to(0)
        teachers = [(task.teacher(steps.STEPS), gains[name]) for name, task in tasks.items()]
        if (correction := path.begin_correction(loosened(min(fraction, 0.999), slack))).parameters:
            _LOG.info("Taking %d steps of distillation", steps.STEPS)
            nearest = steps.distil(correction, teachers, kinds) or binding
            path.move_to(path.fraction)
            verified = _verified(path, kinds, nearest)
    if verified is None or not lost() < without_steps:
        path.correction = None
        _, binding = search(path.move_to, excesses, min(fraction, 0.999))
        verified = _verified(path, kinds, binding)

    binding, drifts = verified
    of_tasks = reports(path.fraction, path.correction)
    shares, notes = zip(*(_kept(n, of_base[n], of_tasks[n]) for n in tasks), strict=True)
    if min(shares) < _KEPT:
        kind = kinds[binding]
        remedy = how_to_loosen(binding, kind.limit, is_own=not kind.keep.private)
        notes += (f"The limit on {binding!r} is the cause of the loss. {remedy}",)
    return Report(drifts, list(notes))


def _verified(
    path: Path, kinds: Mapping[str, Kind], binding: str
) -> tuple[str, dict[str, KindReport]]:
    """Move on along the path while a kind is over its limit on the held-out examples."""
    _LOG.info("Measuring the drift")
    report = cache(lambda name, fraction: kinds[name].report())

    def excess(name: str) -> float:
        return _excess(report(name, path.fraction))

    while over := next((name for name in (binding, *kinds) if excess(name) > 1), None):
        if (start := path.fraction) == 1:
            raise _not_reached(over)
        found, binding = search(path.move_to, {over: partial(excess, over)}, start)
        if found <= start:  # rounding noise has misled the search
            further = loosened(start, 0.5)
            path.move_to(1.0 if further > 0.999 else further)
    return binding, {name: report(name, path.fraction) for name in kinds}


def _excess(report: KindReport) -> float:
    """With a standard error as the margin, so that other examples are within the limit too."""
    assert report.limit is not None
    margin = report.error / report.limit if math.isfinite(report.error) else 0.0
    return report.drift / report.limit + min(margin, 1 / 3)


def _require_base(kinds: Mapping[str, Kind]) -> None:
    name, kind = next(iter(kinds.items()))
    if kind.held_out.measure(2).mean > kind.limit:
        raise _not_reached(name)


def _not_reached(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"With its change undone, the model is still over the limit on {name!r}, so it has an "
        "adapter other than LoRA. Merge that into the weights, and pass the original as `base=`."
    )


def _kept(name: str, of_base: KindReport, of_task: KindReport) -> tuple[float, str]:
    """Both reports are against the tuned model, so the base's rise of the loss is the gain."""
    gain, lost = of_base.loss_change or 0.0, of_task.loss_change or 0.0
    measure = "the fall of its loss"
    if gain < of_base.drift / 4:  # no labels, or not those that it was tuned for
        gain, lost, measure = of_base.drift, of_task.drift, "the divergence from the base"
    if gain <= 0:
        return 1, f"The model does no better than its base on `{name}`. Give examples of its task."
    kept = max(1 - lost / gain, 0.0)
    what = "the new task's gain" if name == _NEW else f"the gain on {name!r}"
    return kept, (
        f"The repair kept {kept:.1%} of {what}, by {measure} ({gain:.3g} nats) on "
        f"{of_task.examples} examples that were set aside."
    )
