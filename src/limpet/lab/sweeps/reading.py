"""From what a user wrote to an `Experiment`."""

import inspect
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from limpet.errors import BadValueError, NewerFormatError, UnreadableError
from limpet.lab.benchmarks.finding import find_benchmark
from limpet.lab.benchmarks.own_data import OwnData
from limpet.lab.methods.finding import MethodSpec, find_method
from limpet.lab.runs.resolving import resolve
from limpet.lab.sweeps.experiment import Entry, Experiment
from limpet.lab.sweeps.experiment_file import locate, read_table
from limpet.lab.sweeps.folder import SweepFolder
from limpet.lab.sweeps.grids import MAX_RUNS, Label, Seeds, Strengths
from limpet.lab.sweeps.keys import (
    ROW_KEYS,
    TOP_KEYS,
    Table,
    canonical,
    keyed,
    merged,
    nested,
    top_level,
)
from limpet.lab.sweeps.migration import Migration
from limpet.lab.sweeps.rows import MethodLabel, row_names, row_tables
from limpet.lab.sweeps.search import grid_points
from limpet.lab.user_code.importing import importing_from
from limpet.lab.values import Count, Flag, checked, explained

FORMAT = 1
DEFAULT_VALIDATION = 0.1

_DATA_KEYS = tuple(inspect.signature(OwnData).parameters)


def read_experiment(source: str | Path | Table, /, **overrides: Any) -> Experiment:
    """Read a TOML file, a shipped experiment by name, or a mapping with the same keys.

    `overrides` win over all that it says, for every method. Reading checks the user's own data
    and imports the user's code.
    """
    return read_for_folder(source, overrides, None)


def read_for_folder(
    source: Experiment | str | Path | Table, overrides: Table, out: str | Path | None
) -> Experiment:
    """The experiment as it continues the sweep in `out`, which may be of an earlier release."""
    migration = Migration({} if out is None else SweepFolder(out).read_records())
    if out is not None and migration.old_runs:
        with suppress(UnreadableError):
            migration.digests |= SweepFolder(out).read_experiment().migrated_digests
    if isinstance(source, Experiment):
        if source.source is None or not migration.old_runs:
            return source
        written, overrides, folder = source.source
        with importing_from(folder):
            return _experiment(written, overrides, folder, migration)
    if isinstance(source, Mapping):
        with importing_from(Path.cwd()):
            return _experiment(source, overrides, Path.cwd(), migration)
    path = locate(source)
    folder = path.absolute().parent
    with explained(before=f"{source}: "), importing_from(folder):
        return _experiment(read_table(path), overrides, folder, migration)


def _experiment(written: Table, overrides: Table, folder: Path, migration: Migration) -> Experiment:
    source = written, overrides, folder
    # Before the other keys, which a newer format may have added to.
    stated = {canonical(key): value for key, value in written.items()}.get("format", FORMAT)
    if (version := checked("format", Count, stated)) > FORMAT:
        raise NewerFormatError(
            f"It has format {version}, and this limpet reads {FORMAT}. Upgrade limpet."
        )
    written = top_level(written)
    overrides = nested(overrides, written)
    rows = _rows(written, overrides)
    top = merged(written, overrides)
    if ("benchmark" in top) == ("data" in top):
        raise BadValueError(
            'Name the tasks in one way: with a line such as benchmark = "permuted-digits", or '
            "with a [data] table for your own."
        )
    if not rows:
        raise BadValueError('Name the methods to compare, as in methods = ["none", "ewc-exact"].')

    data = _own_data(top["data"], folder, migration) if "data" in top else None
    if data is None:
        given = top["benchmark"]
        name, benchmark, _ = find_benchmark(
            given if isinstance(given, type) else checked("benchmark", Label, given)
        )
    else:
        name, benchmark = "Own data", data.benchmark
    experiment = Experiment(
        title=checked("title", Label, top.get("title") or name),
        summary=benchmark.summary,
        entries=tuple(_entry(row, data or name, *rows[row], migration) for row in rows),
        migrated_digests=migration.digests,
        source=source,
        data=data,
        code_folder=folder,
        device=checked("device", str, top.get("device", "auto")),
    )
    if experiment.run_count > MAX_RUNS:
        raise BadValueError(
            f"It makes {experiment.run_count:,} runs, past the limit of {MAX_RUNS:,}. Choose the "
            "strength on fewer tuning_seeds, or split the experiment."
        )
    return experiment


def _rows(written: Table, overrides: Table) -> dict[str, tuple[MethodSpec, dict[str, Any]]]:
    """Each row's method and choices. An option at the top is for the methods that have it."""
    listed = row_names(written)
    names = row_names(overrides, listed) if "methods" in overrides else listed
    if not names:
        keyed(merged(written, overrides), TOP_KEYS, "the experiment")  # `methods`, misspelled?
        return {}
    tables = row_tables(written, listed or names), row_tables(overrides, [*listed, *names])

    def spec_of(name: str) -> MethodSpec:
        own = merged(*(each.get(name.lower(), {}) for each in tables))
        return find_method(checked("method", MethodLabel, own.get("method", name)))

    specs = {name: spec_of(name) for name in names}
    known = [*TOP_KEYS, *(key for spec in specs.values() for key in spec.options)]
    keyed(overrides, dict.fromkeys(known), "the experiment")
    for name in listed if written.keys() - known else ():  # it may be for a row that is left out
        with suppress(ValueError):
            known += spec_of(name).options
    keyed(written, dict.fromkeys(known), "the experiment")

    rows = {}
    for name, spec in specs.items():
        keys, layers = (*ROW_KEYS, *spec.options), []
        for layer, table in zip((written, overrides), tables, strict=True):
            shared = {key: layer[key] for key in keys if key in layer}
            if isinstance(shared.get("strengths"), Mapping):
                del shared["strengths"]
            own = keyed(table.get(name.lower(), {}), ("method", *keys), f"[method.{name}]")
            layers += [shared, {key: own[key] for key in own if key != "method"}]
        rows[name] = spec, merged(*layers)
    return rows


def _entry(
    name: str,
    benchmark: str | OwnData,
    spec: MethodSpec,
    choices: dict[str, Any],
    migration: Migration,
) -> Entry:
    with explained(after=f" (For the method {name}.)"):
        seeds = checked("seeds", Seeds, choices.pop("seeds", 0))
        tuning_seeds = checked("tuning_seeds", Seeds, choices.pop("tuning_seeds", seeds))
        retrain = checked("retrain", Flag, choices.pop("retrain", False))
        strengths: tuple[float, ...] = ()
        if "strengths" in choices:
            strengths = checked("strengths", Strengths, choices.pop("strengths"))
            choices["strength"] = strengths[0]
        choices.setdefault("validation", DEFAULT_VALIDATION)
        points = grid_points(choices, spec)
        resolver = partial(resolve, benchmark, spec.name)
        grid = tuple(dict.fromkeys(migration.resolved(resolver, point) for point in points))
        settings = grid[0]
        if not strengths or settings.strength_source is None:
            strengths = (settings.strength,)
        if len(strengths) * len(grid) > 1 and settings.validation == 0:
            raise BadValueError(
                "Settings are chosen on validation data, so validation must be above 0. For "
                "final runs on all the data, set retrain = true."
            )
    return Entry(
        name=name,
        summary=spec.summary,
        has_penalty=spec.has_penalty,
        settings=settings,
        strengths=strengths,
        tuning_seeds=tuning_seeds,
        seeds=seeds,
        retrain=retrain,
        grid=grid if len(grid) > 1 else (),
        grid_keys=tuple(key for key in choices if len({each.value_of(key) for each in grid}) > 1),
    )


def _own_data(table: Any, folder: Path, migration: Migration) -> OwnData:
    if isinstance(table, OwnData):
        return migration.own_data(table.options) or table
    options: dict[str, Any] = {"files": []} | keyed(table, _DATA_KEYS, "[data]")
    for key in options.keys() & {"files", "test_files"}:
        items = options[key] if isinstance(options[key], list) else [options[key]]
        options[key] = [
            folder / os.path.expanduser(item) if isinstance(item, str) else item  # noqa: PTH111
            for item in items
        ]
    return migration.own_data(options) or OwnData(**options)
