"""The tables of results as text, for the terminal, the page and LaTeX alike."""

from collections.abc import Callable, Iterator, Mapping
from itertools import combinations
from typing import Any

from rich.filesize import decimal
from rich.text import Text

from limpet.lab import terminal
from limpet.lab.reports.departures import published_accuracy
from limpet.lab.sweeps.estimates import Estimate
from limpet.lab.sweeps.results import MethodResult, Results

Rows = list[list[Any]]
"""The headings, and then a row for each method."""

LEGEND = (
    "Accuracy is the mean over tasks on test data after the last one, ± its standard error over "
    "seeds. The average incremental accuracy is its mean after each task. Forgetting is the points "
    "that a task loses from its peak (Chaudhry et al., 2018). Memory is what a method keeps from "
    "earlier tasks. Differences in accuracy are paired by seed, with their 95% intervals."
)


def main_table(results: Results) -> Rows:
    columns = {
        "Strength": _strength,
        "Accuracy, %": _accuracy,
        "Seeds": lambda method: len(method.final.finished),
    }
    if any(map(published_accuracy, results.methods)):
        columns["Published, %"] = lambda method: _text(published_accuracy(method))
    if any(method.chosen for method in results.methods):
        columns["Chosen"] = lambda x: x.entry.grid_point(x.entry.settings) if x.chosen else "–"
    return _rows(results, columns)


def measures_table(results: Results) -> Rows:
    """Differences are from the first row, so an experiment's order chooses the baseline."""
    first = results.methods[0]
    columns = {
        "Avg. incremental, %": lambda method: _text(method.final.estimate("mean_accuracy")),
        "Forgetting": lambda method: _text(method.final.estimate("peak_forgetting")),
        "Memory": _memory,
        "Final accuracy over first row": lambda x: (
            "–" if x is first else _gap(x.final.minus(first.final))
        ),
    }
    return _rows(results, columns)


def transfer_table(results: Results) -> Rows:
    def score(key: str) -> Callable[[MethodResult], str]:
        return lambda method: _text(method.final.estimate(key))

    columns = {
        "Pooled accuracy, %": score("pooled_accuracy"),
        "Backward transfer": score("backward_transfer"),
        "Forward transfer": score("forward_transfer"),
        "Seconds": lambda method: _text(method.seconds),
    }
    return _rows(results, columns)


def differences(results: Results) -> Iterator[tuple[str, str, Estimate]]:
    """Each row's final accuracy minus that of each earlier one with which it shares a seed."""
    for earlier, later in combinations(results.methods, 2):
        if (gap := later.final.minus(earlier.final)) is not None:
            yield later.name, earlier.name, gap


def pairs_table(results: Results) -> Rows:
    rows = [[f"{a} − {b}", _gap(gap), gap.seeds] for a, b, gap in differences(results)]
    return [["Methods", "Difference", "Seeds"], *rows]


def show_results(results: Results) -> None:
    out = terminal.console()
    for headings, *rows in (main_table(results), measures_table(results)):
        table = terminal.table(*headings, numeric=True)
        table.collapse_padding = True
        for column in table.columns:  # on a narrow terminal, wrap and never cut
            column.no_wrap, column.overflow = False, "fold"
        for row in rows:
            table.add_row(*(Text(str(cell)) for cell in row))
        out.print(table)
    out.print(LEGEND)
    for method in results.methods:
        for remark in method.remarks:
            out.print(f"{method.name}: {remark}.", style="yellow", soft_wrap=True)
    for damage in results.damaged:
        out.print(f"{damage} It is left out.", style="yellow", soft_wrap=True)


def _rows(results: Results, columns: Mapping[str, Callable[[MethodResult], Any]]) -> Rows:
    rows = [[each.name, *(cell(each) for cell in columns.values())] for each in results.methods]
    return [["Method", *columns], *rows]


def _strength(method: MethodResult) -> str:
    return (
        "–" if method.strength is None or not method.entry.has_strength else f"{method.strength:g}"
    )


def _accuracy(method: MethodResult) -> str:
    is_diverged = method.accuracy is None and method.records and not method.missing
    return "diverged" if is_diverged else _text(method.accuracy)


def _memory(method: MethodResult) -> str:
    state = method.final.estimate("state_bytes")
    return "–" if state is None else decimal(round(state.mean))


def _text(estimate: Estimate | None) -> str:
    return "–" if estimate is None else str(estimate)


def _gap(gap: Estimate | None) -> str:
    if gap is None or gap.error is None:
        return "–" if gap is None else f"{gap.mean:+z.2f}"
    return f"{gap.mean:+z.2f} [{gap.mean - gap.half_width:z.2f}, {gap.mean + gap.half_width:z.2f}]"
