"""Every way in which a result was made differently from the published one."""

from dataclasses import replace
from typing import Any

from limpet.lab.benchmarks import BENCHMARKS
from limpet.lab.methods import METHODS
from limpet.lab.reports.published import PUBLISHED, PublishedTable
from limpet.lab.settings import SETTABLE_KEYS, Settings, format_value
from limpet.lab.sweeps.estimates import Estimate
from limpet.lab.sweeps.results import MethodResult

# Not a method's own settings in `METHODS`: some of those are our shortcuts.
_IN_THE_PAPERS: dict[str, dict[str, Any]] = {
    "ewc-exact-500": {"max_examples": 500},
    "hf-momentum": {"normalize": False},
}
# These change no final accuracy.
_IMMATERIAL = {"curvature_batch_size", "interim_examples", "score_unseen"}
_OPEN_READINGS = {"restart_optimizer", "momentum", "direction_decay", "anchors"}
_REPORTED_SEPARATELY = {"seed", "strength", "other_strengths", "validation", "epochs", "steps"}


def published_table(method: MethodResult) -> PublishedTable | None:
    """Only for a run with as many tasks as the paper's: accuracy falls as tasks are added."""
    settings = method.entry.settings
    if settings.benchmark not in PUBLISHED:
        return None
    is_same_size = settings.tasks == BENCHMARKS[settings.benchmark].protocol["tasks"]
    return PUBLISHED[settings.benchmark] if is_same_size else None


def published_accuracy(method: MethodResult) -> Estimate | None:
    settings = method.entry.settings
    table = published_table(method)
    # A paper's one column for EWC stands for both readings of the anchors.
    column = "ewc-exact" if settings.method == "ewc-online" else settings.method
    return None if table is None else table.accuracy.get(column)


def departures(method: MethodResult) -> list[str]:
    """From the protocol of the benchmark's published table; none if it has no such table."""
    table = PUBLISHED.get(method.entry.settings.benchmark)
    if table is None:
        return []
    return [*_in_settings(method.entry.final_settings, table), *_in_effort(method, table)]


def _in_settings(ours: Settings, table: PublishedTable) -> list[str]:
    benchmark = BENCHMARKS[ours.benchmark]
    theirs = Settings(
        benchmark=ours.benchmark,
        method=ours.method,
        **{**benchmark.protocol, **_IN_THE_PAPERS.get(ours.method, {})},
    )
    if any(METHODS[name].is_ewc for name in ours.method.split("+") if name in METHODS):
        theirs = replace(theirs, anchors=benchmark.ewc_anchors)
    if "hf-momentum" in ours.method.split("+"):
        theirs = replace(theirs, direction_decay=benchmark.direction_decay)
    if ours.hidden in table.networks:
        theirs = replace(theirs, hidden=ours.hidden)
    found = []
    if ours.task_length != theirs.task_length:
        found.append(f"{ours.task_length} a task (published: {theirs.task_length})")
    if benchmark.scenario == "class-incremental":  # the paper is silent, so either is a reading
        found.append(f"training softmax over {ours.train_classes} classes (published: not stated)")
        theirs = replace(theirs, train_classes=ours.train_classes)
    for key in SETTABLE_KEYS:
        used, published = format_value(getattr(ours, key)), format_value(getattr(theirs, key))
        if used != published and key not in _IMMATERIAL | _REPORTED_SEPARATELY:
            published = (
                "all examples" if (key, published) == ("max_examples", "none") else published
            )
            published = "not stated" if table.unstated and key in _OPEN_READINGS else published
            found.append(f"{key} = {used} (published: {published})")
    if ours.validation > 0:
        found.append(f"{100 * ours.validation:g}% of the training data held out")
    return found


def _in_effort(method: MethodResult, table: PublishedTable) -> list[str]:
    found = []
    seeds = len(method.final.finished)
    if table.seeds is not None and seeds != table.seeds:
        found.append(f"{_seeds(seeds)} (published: {table.seeds})")
    if not method.entry.has_strength:
        return found
    if len(method.entry.strengths) == 1:
        is_tuned = method.entry.settings.strength_source == "tuned"
        searched = "chosen on validation data beforehand" if is_tuned else "not searched"
        return [*found, f"one strength, {searched}"]
    tried = len(method.tuning.keys() & table.strengths)
    if tried < len(table.strengths):
        found.append(f"{tried} of the {len(table.strengths)} published strengths tried")
    if method.strength is not None:
        tuning_seeds = len(method.tuning[method.strength].records)
        if tuning_seeds < (table.seeds or seeds):
            found.append(f"strength chosen on {_seeds(tuning_seeds)}")
    return found


def _seeds(count: int) -> str:
    return f"{count} seed" if count == 1 else f"{count} seeds"
