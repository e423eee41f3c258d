"""The results as CSV: one row a method, a run, or a pair of methods."""

import csv
from collections.abc import Iterable
from io import StringIO
from typing import Any

from limpet.lab.records import SCORES
from limpet.lab.reports.departures import departures, published_accuracy
from limpet.lab.reports.tables import differences
from limpet.lab.sweeps.results import MethodResult, Results

_SCORES = (*SCORES, "final_validation_accuracy", "state_bytes")
_RUN_SETTINGS = ("benchmark", "method", "train_classes", "strength", "seed", "validation")


def summary_csv(results: Results) -> bytes:
    rows = list(map(_summary, results.methods))
    return _csv([list(rows[0]), *(row.values() for row in rows)])


def runs_csv(results: Results) -> bytes:
    rows = [
        [
            method.name,
            *(getattr(settings, key) for key in _RUN_SETTINGS),
            method.entry.grid_point(settings),
            any(record is each for each in method.final.records),
            record["status"],
            *map(record.get, _SCORES),
            record["seconds"]["total"],
        ]
        for method in results.methods
        for settings, record in method.records.items()
    ]
    return _csv(
        [["name", *_RUN_SETTINGS, "grid", "in_summary", "status", *_SCORES, "seconds"], *rows]
    )


def differences_csv(results: Results) -> bytes:
    rows: list[list[Any]] = [["name", "minus", "difference", "lower", "upper", "seeds"]]
    for first, second, gap in differences(results):
        ends = [None] * 2 if gap.error is None else [gap.mean + s * gap.half_width for s in (-1, 1)]
        rows.append([first, second, gap.mean, *ends, gap.seeds])
    return _csv(rows)


def _summary(method: MethodResult) -> dict[str, Any]:
    row = {
        "name": method.name,
        **{key: getattr(method.entry.settings, key) for key in _RUN_SETTINGS[:3]},
        "strength": method.strength if method.entry.has_strength else None,
        "grid": method.entry.grid_point(method.entry.settings) if method.chosen else None,
        "edge_of_grid": method.edge,
        "seeds": len(method.final.finished),
    }
    estimates = {key: method.final.estimate(key) for key in _SCORES}
    estimates |= {"seconds": method.seconds, "published_accuracy": published_accuracy(method)}
    for key, estimate in estimates.items():
        row[key], row[f"{key}_error"] = estimate[:2] if estimate else (None, None)
    return row | {"remarks": "; ".join(method.remarks), "departures": "; ".join(departures(method))}


def _csv(rows: Iterable[Iterable[Any]]) -> bytes:
    text = StringIO()
    csv.writer(text).writerows(map(_as_text, row) for row in rows)
    return text.getvalue().encode("utf-8-sig")  # without the byte-order mark, Excel garbles accents


def _as_text(cell: Any) -> Any:
    """A spreadsheet would take text that starts like a formula for one."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
