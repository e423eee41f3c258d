"""A report in words, for the terminal and the page."""

import textwrap
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from limpet.drift.report import KindReport, Report

SCALE = (
    "Drift is the mean KL divergence from the reference model, in nats a prediction, which for a "
    "language model is a token. For scale, llama.cpp's README has 4-bit quantisation of "
    "Llama-3-8B at 0.03 to 0.07."
)
SIZES = {0.01: "barely changed", 0.07: "changed a little", 0.3: "clearly changed"}
_ENDS_LESS = 0.9
_OWN_KINDS = {
    "documents": "plain text",
    "answers": "replies in a chat",
    "answer starts": "the first token of a reply",
}


def number(value: float) -> str:
    return f"{value:.3f}" if value < 10 else f"{value:.1f}"


def size(drift: float) -> str:
    return next((words for most, words in SIZES.items() if drift <= most), "changed greatly")


def verdict(report: "Report") -> str:
    kinds = report.kinds
    if not kinds:
        return "Nothing was measured."
    name = max(kinds, key=lambda name: kinds[name].drift)
    where = "most on" if len(kinds) > 1 else "on"
    drift = kinds[name].drift
    change = f"The model has {size(drift)}, {where} {_listed([name])} (drift {number(drift)})."
    if over := [name for name, kind in kinds.items() if not kind.within_limit]:
        return f"Over the limit on {_listed(over)}. {change}"
    is_limited = any(kind.limit is not None for kind in kinds.values())
    return f"Within the limit. {change}" if is_limited else change


def remarks(report: "Report") -> list[str]:
    found = [
        f"On {_listed([name])} it ends its turn less often: where a text ends, the end token's "
        f"probability fell from {ends['base']:.0%} to {ends['tuned']:.0%}."
        for name, kind in report.kinds.items()
        if (ends := kind.end_of_turn)
        and ends["tuned"] < min(_ENDS_LESS * ends["base"], ends["base"] - 0.02)
    ]
    return found + report.notes


def legend(report: "Report") -> str:
    meanings = [
        f'"{name}" is {words}' for name, words in _OWN_KINDS.items() if name in report.kinds
    ]
    return f"The kind {'; '.join(meanings)}. {SCALE}" if meanings else SCALE


def cells(kind: "KindReport") -> dict[str, str | None]:
    """A row of the table, by column."""
    limit = None if kind.limit is None else "over " * (not kind.within_limit) + f"{kind.limit:g}"
    return {
        "drift": f"{number(kind.drift)} ± {number(kind.error)}",
        "limit": limit,
        "worst 1%": number(kind.tail["p99"]) if kind.tail else None,
        "same top-1": None if kind.top1_agreement is None else f"{kind.top1_agreement:.1%}",
        "loss change": None if kind.loss_change is None else f"{kind.loss_change:+.3f}",
        "predictions": f"{kind.predictions:,.0f}",
    }


def rows(report: "Report") -> list[list[str]]:
    """The heading and a row for each kind, without the columns that no kind has."""
    found = {name: cells(kind) for name, kind in report.kinds.items()}
    heading = [c for c in next(iter(found.values()), {}) if any(row[c] for row in found.values())]
    body = [[name, *(row[column] or "–" for column in heading)] for name, row in found.items()]
    return [["kind", *heading], *body]


def table(report: "Report") -> str:
    content = [[_printable(cell) for cell in row] for row in rows(report)]
    widths = [max(map(len, column)) for column in zip(*content, strict=True)]
    lines = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, others, widths[1:])])
        for name, *others in content
    ]
    first, *rest = (
        textwrap.fill(_printable(t), 96) for t in (report.verdict, *remarks(report), legend(report))
    )
    return "\n\n".join([first, "\n".join(lines), *rest])


def _listed(names: list[str]) -> str:
    *first, last = (f'"{name}"' for name in names)
    return f"{', '.join(first)} and {last}" if first else last


def _printable(text: str) -> str:
    """A kind's name may hold a terminal's control codes."""
    return "".join(each if each.isprintable() else " " for each in text)
