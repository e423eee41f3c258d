"""The results as CSV: one row a method, and one row a run."""

import csv
from collections.abc import Mapping, Sequence
from io import StringIO
from typing import Any

from limpet.lab.reports.departures import departures, published_accuracy
from limpet.lab.sweeps.estimates import Estimate
from limpet.lab.sweeps.results import MethodResult, Results

_SCORES = ("final_accuracy", "mean_accuracy", "forgetting", "final_validation_accuracy")
# In the last columns, so that the others keep their places.
_FURTHER_SCORES = ("backward_transfer", "forward_transfer", "pooled_accuracy")
_RUN_SETTINGS = ("benchmark", "method", "train_classes", "strength", "seed", "validation")


def summary_csv(results: Results) -> bytes:
    rows = [_summary(method) for method in results.methods]
    return _csv([list(rows[0]), *(list(row.values()) for row in rows)])


def runs_csv(results: Results) -> bytes:
    heading = ["name", *_RUN_SETTINGS, "in_summary", "status", *_SCORES, "seconds", "state_bytes"]
    rows: list[list[Any]] = [[*heading, *_FURTHER_SCORES]]
    for method in results.methods:
        for settings, record in method.records.items():
            rows.append(
                [
                    method.name,
                    *(getattr(settings, key) for key in _RUN_SETTINGS),
                    any(record is each for each in method.final.records),
                    record["status"],
                    *(record.get(key) for key in _SCORES),
                    record["seconds"]["total"],
                    record["state_bytes"],
                    *(record.get(key) for key in _FURTHER_SCORES),
                ]
            )
    return _csv(rows)


def _summary(method: MethodResult) -> dict[str, Any]:
    settings, final = method.entry.settings, method.final
    estimates = {
        **{key: final.estimate(key) for key in _SCORES},
        "seconds": method.seconds,
        "state_bytes": final.estimate("state_bytes"),
        "published_accuracy": published_accuracy(method),
    }
    return {
        "name": method.name,
        **{key: getattr(settings, key) for key in ("benchmark", "method", "train_classes")},
        "strength": method.strength if method.entry.has_strength else None,
        "edge_of_grid": method.edge,
        "seeds": len(final.finished),
        **_columns(estimates),
        "remarks": "; ".join(method.remarks),
        "departures": "; ".join(departures(method)),
        **_columns({key: final.estimate(key) for key in _FURTHER_SCORES}),
    }


def _columns(estimates: Mapping[str, Estimate | None]) -> dict[str, float | None]:
    columns = {}
    for key, estimate in estimates.items():
        columns[key] = estimate.mean if estimate else None
        columns[f"{key}_error"] = estimate.error if estimate else None
    return columns


def _csv(rows: Sequence[Sequence[Any]]) -> bytes:
    text = StringIO()
    csv.writer(text).writerows(map(_as_text, row) for row in rows)
    return text.getvalue().encode("utf-8-sig")  # without the mark, Excel garbles accents


def _as_text(cell: Any) -> Any:
    """A spreadsheet would take text that starts like a formula for one."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
