"""From what a user wrote to an `Experiment`."""

import inspect
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from limpet.lab.benchmarks import BENCHMARKS
from limpet.lab.benchmarks.own_data import OwnData
from limpet.lab.methods import METHODS
from limpet.lab.runs.resolving import resolve
from limpet.lab.settings import SETTABLE_KEYS, read_setting
from limpet.lab.sweeps.experiment import Entry, Experiment
from limpet.lab.sweeps.experiment_file import locate, read_table
from limpet.lab.sweeps.grids import MAX_RUNS, label, seed_list, strength_list
from limpet.lab.user_code.importing import importing_from
from limpet.lab.values import checked, flag, several, text, unknown, whole

FORMAT = 1
MAX_METHODS = 40
DEFAULT_VALIDATION = 0.1

Table = Mapping[str, Any]

_PLURALS = {
    "seed": "seeds",
    "strength": "strengths",
    "tuning_seed": "tuning_seeds",
    "file": "files",
    "test_file": "test_files",
}
_GRID_KEYS = ("strengths", "seeds", "tuning_seeds", "retrain")
_ENTRY_KEYS = (*_GRID_KEYS, *(key for key in SETTABLE_KEYS if key not in _PLURALS))
_TOP_KEYS = ("format", "title", "benchmark", "data", "methods", "method", "device", *_ENTRY_KEYS)
_DATA_KEYS = tuple(inspect.signature(OwnData).parameters)


def read_experiment(source: str | Path | Table, /, **overrides: Any) -> Experiment:
    """Read a TOML file, a shipped experiment by name, or a mapping with the same keys.

    `overrides` win over all that it says, for every method. Reading checks the user's own data
    and imports the user's model.
    """
    if isinstance(source, Mapping):
        return _experiment(source, overrides, Path.cwd())
    path = locate(source)
    try:
        return _experiment(read_table(path), overrides, path.absolute().parent)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from error


def _experiment(written: Table, overrides: Table, folder: Path) -> Experiment:
    # Before the other keys, which a newer format may have added to.
    stated = {_canonical(key): value for key, value in written.items()}.get("format", FORMAT)
    if (version := checked("format", whole(), stated)) > FORMAT:
        raise ValueError(
            f"It has format {version}, and this limpet reads {FORMAT}. Upgrade limpet."
        )
    written, overrides = _top_level(written), _top_level(overrides)
    top = _merged(written, overrides)
    if ("benchmark" in top) == ("data" in top):
        raise ValueError(
            'Name the tasks in one way: with a line such as benchmark = "permuted-digits", or '
            "with a [data] table for your own."
        )
    names = _method_names(top)
    listed = _method_names(written) if "methods" in written else names
    tables = _by_method(written.get("method", {}), listed, "[method.…]")
    grids = written.get("strengths")
    grids = _by_method(grids, listed, "[strengths]") if isinstance(grids, Mapping) else None

    data = _own_data(top["data"], folder) if "data" in top else None
    benchmark = data or checked("benchmark", label, top["benchmark"]).lower()
    if isinstance(benchmark, str) and benchmark not in BENCHMARKS:
        raise unknown("benchmark", benchmark, BENCHMARKS)
    shared = {key: written[key] for key in written.keys() & _ENTRY_KEYS}
    forced = {key: overrides[key] for key in overrides.keys() & _ENTRY_KEYS}
    if grids is not None:
        del shared["strengths"]
    entries = []
    for name in names:
        own = _keyed(tables.get(name.lower(), {}), ("method", *_ENTRY_KEYS), f"[method.{name}]")
        if grids is not None and name.lower() in grids:
            if "strengths" in own:
                raise ValueError(f"The strengths of {name} are given twice. Give them once.")
            own["strengths"] = grids[name.lower()]
        with importing_from(folder):
            entries.append(_entry(name, benchmark, _merged(_merged(shared, own), forced)))

    experiment = Experiment(
        title=checked("title", label, top.get("title") or ("Own data" if data else benchmark)),
        summary=(data.benchmark if data else BENCHMARKS[str(benchmark)]).summary,
        entries=tuple(entries),
        data=data,
        code_folder=folder,
        device=checked("device", text, top.get("device", "auto")),
    )
    if experiment.run_count > MAX_RUNS:
        raise ValueError(
            f"It makes {experiment.run_count:,} runs, past the limit of {MAX_RUNS:,}. Choose the "
            "strength on fewer tuning_seeds, or split the experiment."
        )
    return experiment


def _entry(name: str, benchmark: str | OwnData, choices: dict[str, Any]) -> Entry:
    method = checked("method", label, choices.pop("method", name)).lower()
    if method not in METHODS:
        raise unknown("method", method, METHODS)
    try:
        seeds = checked("seeds", seed_list, choices.pop("seeds", 0))
        tuning_seeds = checked("tuning_seeds", seed_list, choices.pop("tuning_seeds", seeds))
        retrain = checked("retrain", flag, choices.pop("retrain", False))
        strengths: tuple[float, ...] = ()
        if "strengths" in choices:
            strengths = checked("strengths", strength_list, choices.pop("strengths"))
            choices["strength"] = strengths[0]
        settings = resolve(benchmark, method, **{"validation": DEFAULT_VALIDATION, **choices})
        if not strengths or settings.strength_source is None:
            strengths = (settings.strength,)
        if len(strengths) > 1 and settings.validation == 0:
            raise ValueError(
                "The strength is chosen on validation data, so validation must be above 0. For "
                "final runs on all the data, set retrain = true."
            )
    except ValueError as error:
        raise ValueError(f"{error} (For the method {name}.)") from error
    return Entry(
        name=name,
        settings=settings,
        strengths=strengths,
        tuning_seeds=tuning_seeds,
        seeds=seeds,
        retrain=retrain,
    )


def _canonical(spelling: str) -> str:
    key = spelling.strip().lower().replace("-", "_").replace(" ", "_")
    return _PLURALS.get(key, key)


def _keyed(table: Any, known: Collection[str], place: str) -> dict[str, Any]:
    """The table under its keys' canonical spellings."""
    if not isinstance(table, Mapping):
        raise ValueError(f"{place} must be a table of keys and values; found {table!r:.200}.")
    keyed = {}
    for spelling, value in table.items():
        key = _canonical(spelling)
        if key not in known and key in _TOP_KEYS:
            raise ValueError(
                f"{spelling} does not belong in {place}. Move it above all the tables."
            )
        if key not in known:
            raise unknown(f"key in {place}:", spelling, known)
        if key in keyed:
            raise ValueError(f"{key} is given twice in {place}. Give it once.")
        keyed[key] = value
    return keyed


def _top_level(table: Table) -> dict[str, Any]:
    top = _keyed(table, _TOP_KEYS, "the experiment")
    # As in `limpet run`, `method` may name one method. Otherwise it heads the methods' tables.
    if "methods" not in top and not isinstance(top.get("method", {}), Mapping):
        top["methods"] = top.pop("method")
    return top


def _merged(lower: Table, upper: Table) -> dict[str, Any]:
    lengths = ("epochs", "steps")
    displaces = any(read_setting(key, upper[key]) for key in lengths if key in upper)
    return {key: lower[key] for key in lower if not (displaces and key in lengths)} | dict(upper)


def _method_names(top: Table) -> list[str]:
    if not top.get("methods"):
        raise ValueError('Name the methods to compare, as in methods = ["none", "ewc-exact"].')
    names = checked("methods", several(label), top["methods"])
    if len(names) > MAX_METHODS:
        raise ValueError(f"It lists {len(names)} methods, past the limit of {MAX_METHODS}.")
    distinct = {name.lower(): name for name in names}
    return [folded if folded in METHODS else name for folded, name in distinct.items()]


def _by_method(table: Any, names: Collection[str], place: str) -> dict[str, Any]:
    """A table with a key for each of some methods, under their names in lower case."""
    if not isinstance(table, Mapping):
        raise ValueError("Both method and methods name methods. List them all under methods.")
    folded = {" ".join(key.lower().split()): value for key, value in table.items()}
    if len(folded) < len(table):
        raise ValueError(f"{place} has a method twice. Give it once.")
    for key in sorted(folded.keys() - {name.lower() for name in names}):
        raise ValueError(
            f"{place} has {key!r}, which is not under methods ({', '.join(names)}). Add it there "
            "if it is a method; if it is a setting for all of them, move it above all the tables."
        )
    return folded


def _own_data(table: Any, folder: Path) -> OwnData:
    if isinstance(table, OwnData):
        return table
    options = _keyed(table, _DATA_KEYS, "[data]")
    for key in options.keys() & {"files", "test_files"}:
        items = options[key] if isinstance(options[key], list) else [options[key]]
        options[key] = [
            folder / os.path.expanduser(item) if isinstance(item, str) else item  # noqa: PTH111
            for item in items
        ]
    return OwnData(**{"files": [], **options})
