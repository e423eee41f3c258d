"""The keys of an experiment: one rule for a file, a mapping and `--set`."""

from collections.abc import Collection, Mapping
from typing import Any

from limpet.errors import BadValueError
from limpet.lab.settings import GRID_KEYS, SETTABLE_KEYS
from limpet.lab.values import key_spelling, unknown

Table = Mapping[str, Any]

_PLURALS = {
    "seed": "seeds",
    "strength": "strengths",
    "tuning_seed": "tuning_seeds",
    "file": "files",
    "test_file": "test_files",
}
ROW_KEYS = (*GRID_KEYS, *(key for key in SETTABLE_KEYS if key not in _PLURALS))
TOP_KEYS = ("format", "title", "benchmark", "data", "methods", "method", "device", *ROW_KEYS)


def canonical(spelling: str) -> str:
    key = key_spelling(spelling)
    return _PLURALS.get(key, key)


def keyed(table: Any, known: Collection[str] | None, place: str) -> dict[str, Any]:
    """The table under its keys' canonical spellings. With `known`, it may hold no others."""
    if not isinstance(table, Mapping):
        raise BadValueError(f"{place} must be a table of keys and values; found {table!r:.200}.")
    found = {}
    for spelling, value in table.items():
        key = canonical(spelling)
        if known is not None and key not in known:
            if key in TOP_KEYS:
                raise BadValueError(
                    f"{spelling} does not belong in {place}. Move it above all the tables."
                )
            raise unknown(f"key in {place}:", spelling, known)
        if key in found:
            raise BadValueError(f"{key} is given twice in {place}. Give it once.")
        found[key] = value
    return found


def top_level(table: Table) -> dict[str, Any]:
    top = keyed(table, None, "the experiment")
    # As in `limpet run`, `method` may name one method. Otherwise it heads the methods' tables.
    if "methods" not in top and not isinstance(top.get("method", {}), Mapping):
        top["methods"] = top.pop("method")
    return top


def nested(overrides: Table, written: Table) -> dict[str, Any]:
    """Overrides in the shape of a file, where `method.NAME.KEY` and the like reach into tables."""
    top = top_level({key: value for key, value in overrides.items() if "." not in key})
    rows: dict[str, dict[str, Any]] = {}
    for spelling in [key for key in overrides if "." in key]:
        table, _, inner = spelling.partition(".")
        row, _, key = inner.rpartition(".")
        if canonical(table) == "strengths":
            row, key = inner, "strengths"
        elif canonical(table) == "data" and not row:
            data = keyed(top.get("data", written.get("data", {})), None, "[data]")
            top["data"] = data | {canonical(key): overrides[spelling]}
            continue
        elif canonical(table) != "method" or not row:
            raise BadValueError(
                f"Unknown key {spelling!r}. A key with dots is method.NAME.KEY, strengths.NAME or "
                "data.KEY."
            )
        rows.setdefault(row.strip().strip("\"'"), {})[key] = overrides[spelling]
    return {"method": rows} | top if rows else top


def merged(*layers: Table) -> dict[str, Any]:
    """Each over the one before. Epochs and steps say the same, so one displaces the other."""
    lengths = ("epochs", "steps")
    table: dict[str, Any] = {}
    for layer in layers:
        if any(str(layer.get(key)).strip().lower() != "none" for key in lengths):
            table = {key: value for key, value in table.items() if key not in lengths}
        table |= layer
    return table
