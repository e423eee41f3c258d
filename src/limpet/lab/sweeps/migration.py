"""Sweep folders of limpet 0.1 and 0.2: they open as they are, and resume with no run repeated.

Since then, some defaults have changed, and so has the digest of a model's code. A row that has
such records keeps the defaults that it began with.
"""

import ast
import hashlib
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from limpet.lab import records
from limpet.lab.benchmarks.own_data import OwnData
from limpet.lab.records import Record
from limpet.lab.settings import Settings
from limpet.lab.user_code.code_digest import statements_used
from limpet.lab.user_code.importing import import_module_of
from limpet.lab.values import names_function

_OF_THE_HESSIAN_FREE_PAPER = ("permuted-mnist", "disjoint-mnist", "single-head-mnist")
_FORMER_LABELS = ({"trim_labels": False, "class_order": "text"}, {"trim_labels": False})


def is_old(record: Record) -> bool:
    return "lora_rank" not in record["settings"]


def upgraded(record: Record) -> Record:
    """With the scores that follow from its accuracy matrix, and None for the others it lacks."""
    scores = records.matrix_scores(record["accuracy"]) if record["status"] == "finished" else {}
    if is_old(record) and "joint" in record["settings"]["method"].split("+"):
        record = record | {"state_bytes": None}  # it did not count the data that it keeps
    return dict.fromkeys(["description", *records.SCORES]) | scores | record


def with_new_digests(settings: Settings, digests: Mapping[str, str]) -> Settings:
    """The settings of an old record, under the digests that its code had when it was adopted."""
    model = digests.get(f"{settings.model} {settings.model_code}", settings.model_code)
    backbone = digests.get(f"{settings.backbone} {settings.backbone_code}", settings.backbone_code)
    return replace(settings, model_code=model, backbone_code=backbone)


class Migration:
    def __init__(self, stored: Mapping[Settings, Record]) -> None:
        self.old_runs = [settings for settings, record in stored.items() if is_old(record)]
        self.digests: dict[str, str] = {}
        """From a name with its former digest to its present one."""

    def own_data(self, options: Mapping[str, Any]) -> OwnData | None:
        """The data with its labels as they were read then, if that is what old runs had."""
        stored = {run.data for run in self.old_runs} - {None}
        for former in _FORMER_LABELS if stored else ():
            with suppress(ValueError), warnings.catch_warnings(action="ignore"):
                if (data := OwnData(**{**former, **options})).digest in stored:
                    return data
        return None

    def resolved(self, resolve: Callable[..., Settings], choices: Mapping[str, Any]) -> Settings:
        """A row's settings: those of old runs if only defaults differ, or else the present ones."""
        settings = resolve(**choices)
        if not self.old_runs:
            return settings
        self._adopt_digests(settings)
        left_open = [key for key in ("strength", "other_strengths") if key not in choices]
        runs = [run for run in self.old_runs if run.method == settings.method]
        for former in _former_defaults(settings):
            then = resolve(**{**former, **choices})
            for run in runs:
                if "strength" in left_open and run.strength_source == "given":
                    continue
                found = replace(then, **{key: getattr(run, key) for key in left_open})
                varying = {key: getattr(run, key) for key in ("seed", "strength", "validation")}
                if replace(found, **varying) == with_new_digests(run, self.digests):
                    return found
        return settings

    def _adopt_digests(self, settings: Settings) -> None:
        """Only once, so that a later edit to a helper module invalidates the runs."""
        if settings.model and settings.model_code:
            former = _module_digest(settings.model)
            self.digests.setdefault(f"{settings.model} {former}", settings.model_code)
        if settings.backbone and settings.backbone_code and names_function(settings.backbone):
            from limpet.lab.networks.backbone import call_factory  # imports torch

            _, former = call_factory(settings.backbone, str(_module_digest(settings.backbone)))
            self.digests.setdefault(f"{settings.backbone} {former}", settings.backbone_code)


def _former_defaults(settings: Settings) -> Iterator[dict[str, Any]]:
    restarted = {"restart_optimizer": True, "direction_decay": None}
    for reading in ({}, restarted | {"momentum": 0.5}, restarted):
        if not reading or settings.benchmark in _OF_THE_HESSIAN_FREE_PAPER:
            yield reading
            yield from [reading | {"train_classes": "current"}] if settings.is_linear else []


def _module_digest(name: str) -> str | None:
    """The former digest of `module:function`, which did not follow imports."""
    try:
        source = Path(inspect.getsourcefile(import_module_of(name, "model")) or "").read_bytes()
    except (OSError, TypeError):
        return None
    used = statements_used(ast.parse(source).body, {name.partition(":")[2]})
    return hashlib.sha256("\n".join(map(ast.unparse, used)).encode()).hexdigest()
