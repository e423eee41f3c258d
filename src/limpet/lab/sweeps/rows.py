"""The rows that an experiment names, and what it says of each."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

from limpet.errors import BadValueError
from limpet.lab.methods import METHODS
from limpet.lab.methods.finding import method_name
from limpet.lab.sweeps.grids import Label
from limpet.lab.sweeps.keys import Table, keyed
from limpet.lab.values import Several, checked, toml_list

MAX_METHODS = 40

MethodLabel = Annotated[Label, BeforeValidator(lambda x: _text(x) if isinstance(x, type) else x)]


def row_names(layer: Table, known: Collection[str] = ()) -> list[str]:
    """Under `methods`. Text is split at its commas, but not inside a row that is known."""
    tables = layer.get("method")
    rows = {_folded(name): name for name in (tables if isinstance(tables, Mapping) else ())}
    listed = {_folded(name): name for name in known}
    given = layer.get("methods") or []
    if isinstance(given, str) and _folded(given) not in rows | listed:
        given = toml_list(given)
    if isinstance(given, str):
        given = _split(given, rows | listed)
    names = checked("methods", Several[MethodLabel], given)
    if len(names) > MAX_METHODS:
        raise BadValueError(f"It lists {len(names)} methods, past the limit of {MAX_METHODS}.")
    distinct = {name.lower(): listed.get(_folded(name), name) for name in names}
    return list(dict.fromkeys(key if key in METHODS else name for key, name in distinct.items()))


def row_tables(layer: Table, names: Collection[str]) -> dict[str, dict[str, Any]]:
    """By name in lower case: each row's `[method.NAME]`, with its line of `[strengths]`."""
    written = _by_row(layer.get("method", {}), names, "[method.…]")
    tables = {name: keyed(table, None, f"[method.{name}]") for name, table in written.items()}
    if isinstance(grids := layer.get("strengths"), Mapping):
        for name, grid in _by_row(grids, names, "[strengths]").items():
            if "strengths" in tables.setdefault(name, {}):
                raise BadValueError(f"The strengths of {name} are given twice. Give them once.")
            tables[name]["strengths"] = grid
    return tables


def _by_row(table: Any, names: Collection[str], place: str) -> dict[str, Any]:
    if not isinstance(table, Mapping):
        raise BadValueError("Both method and methods name methods. List them all under methods.")
    by_name = {" ".join(_text(key).lower().split()): value for key, value in table.items()}
    if len(by_name) < len(table):
        raise BadValueError(f"{place} has a method twice. Give it once.")
    if strange := by_name.keys() - {name.lower() for name in names}:
        raise BadValueError(
            f"{place} has {min(strange)!r}, which is not under methods ({', '.join(names)}). Add "
            "it there if it is a method; if it is a setting for all of them, move it above all the "
            "tables."
        )
    return by_name


def _text(key: Any) -> str:
    return method_name(key) if isinstance(key, type) else str(key)


def _folded(name: Any) -> tuple[str, ...]:
    return tuple(" ".join(piece.lower().split()) for piece in str(name).split(","))


def _split(text: str, rows: Mapping[tuple[str, ...], str]) -> list[str]:
    pieces, folded, names, place = text.split(","), _folded(text), [], 0
    while place < len(pieces):
        fitting = [row for row in rows if folded[place : place + len(row)] == row]
        longest = max(fitting, key=len, default=())
        names.append(rows[longest] if len(longest) > 1 else pieces[place])
        place += max(1, len(longest))
    return names
