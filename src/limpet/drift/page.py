"""A report as one HTML file, with no script and nothing to fetch."""

import math
from html import escape
from importlib.resources import files
from string import Template
from typing import TYPE_CHECKING

from limpet.drift import wording

if TYPE_CHECKING:
    from limpet.drift.report import Example, KindReport, Report, Token

# The ends of the logarithmic scale, and the drift of 4-bit quantisation.
_LEAST, _MOST, _QUANTISED = 0.001, 30.0, (0.03, 0.07)
_FULL_SHADE = 3.0
_LONGEST_CONTEXT = 60


def render(report: "Report", *, examples: bool) -> str:
    heading, *body = wording.rows(report)
    kinds = report.kinds.items()
    is_limited = any(kind.limit is not None for _, kind in kinds)
    worst_first = sorted(kinds, key=lambda named: -named[1].drift)
    sections = [_section(name, kind) for name, kind in worst_first if examples and kind.worst]
    return Template(files(__package__).joinpath("page.html").read_text("utf-8")).substitute(
        state="over" if not report.within_limit else "within" if is_limited else "",
        verdict=escape(report.verdict),
        remarks="".join(f"<li>{escape(remark)}</li>" for remark in wording.remarks(report)),
        heading="".join(f"<th>{escape(cell)}</th>" for cell in heading),
        rows="".join(_row(heading, row, k) for row, (_, k) in zip(body, kinds, strict=True)),
        bars="".join(_bar(name, kind) for name, kind in kinds),
        ticks="".join(f'<i style="left:{_place(x)}">{x:g}</i>' for x in (0.01, 0.1, 1, 10)),
        band=f"{_place(_QUANTISED[0])}",
        band_end=f"{_place(_QUANTISED[1])}",
        scale=escape(wording.legend(report)),
        sections="".join(sections) or "<p class=note>This page quotes no examples.</p>",
    )


def _row(heading: list[str], row: list[str], kind: "KindReport") -> str:
    cells = zip(heading[1:], row[1:], strict=True)
    content = "".join(f'<td data-name="{escape(name)}">{escape(cell)}</td>' for name, cell in cells)
    return (
        f'<tr class="{"" if kind.within_limit else "over"}"><th>{escape(row[0])}</th>{content}</tr>'
    )


def _place(drift: float) -> str:
    drift = min(max(drift, _LEAST), _MOST) if math.isfinite(drift) else _MOST
    return f"{math.log(drift / _LEAST, _MOST / _LEAST):.1%}"


def _bar(name: str, kind: "KindReport") -> str:
    limit = "" if kind.limit is None else f'<u style="left:{_place(kind.limit)}"></u>'
    bar = (
        f'<b class="{"" if kind.within_limit else "over"}" style="width:{_place(kind.drift)}"></b>'
    )
    return f'<span>{escape(name)}</span><div class="track">{bar}{limit}</div>'


def _section(name: str, kind: "KindReport") -> str:
    content = "".join(map(_example, kind.worst))
    return f"<section><h2>Moved most in <q>{escape(name)}</q></h2>{content}</section>"


def _example(example: "Example") -> str:
    tokens = example.tokens
    first = next((i for i, token in enumerate(tokens) if token.drift is not None), len(tokens))
    folded = max(first - _LONGEST_CONTEXT, 0)
    content = f"<h3>Example {example.index}: drift {wording.number(example.drift)}</h3>"
    if folded:
        start = escape("".join(token.text for token in tokens[:folded]))
        content += f"<details><summary>{folded} earlier tokens</summary>"
        content += f'<p class="text">{start}</p></details>'
    if tokens:
        content += f'<div class="text" dir="auto">{"".join(map(_token, tokens[folded:]))}</div>'
    if example.answers:
        sides = (
            f'<div><h4>The {side} model answers</h4><p dir="auto">{escape(answer)}</p></div>'
            for side, answer in example.answers.items()
        )
        content += f'<div class="answers">{"".join(sides)}</div>'
    return f"<article>{content}</article>"


def _token(token: "Token") -> str:
    if token.drift is None:
        return escape(token.text)
    shade = min(math.sqrt(token.drift / _FULL_SHADE), 1) if token.drift >= 0 else 1
    sides = "".join(
        f"<span><b>{side}</b>"
        + "".join(f"<span><code>{_visible(text)}</code>{p:.1%}</span>" for text, p in likeliest)
        + "</span>"
        for side, likeliest in (("base", token.base), ("tuned", token.tuned))
        if likeliest
    )
    tip = f'<span class="tip"><em>drift {wording.number(token.drift)}</em>{sides}</span>'
    text = escape(token.text.replace("\n", "↵\n")) or "&hairsp;"
    return f'<span class="token" tabindex="0" style="--shade:{shade:.2f}">{text}{tip}</span>'


def _visible(text: str) -> str:
    return escape(text.replace(" ", "␣").replace("\n", "↵").replace("\t", "⇥"))
