"""The results as a LaTeX table, for `\\input` in a paper that loads booktabs."""

import re

from limpet.lab.reports.tables import LEGEND, Rows, main_table, measures_table
from limpet.lab.reports.wording import caveats, protocol
from limpet.lab.sweeps.results import Results

_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "#$%&_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "×": r"$\times$",
        "–": "--",
        "\n": " ",
    }
)


def latex_table(results: Results) -> str:
    caption = [f"{results.experiment.title}.", LEGEND, protocol(results), *caveats(results)]
    lines = [
        r"% Needs \usepackage{booktabs}.",
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{_escaped(' '.join(caption))}}}",
        *_tabular(main_table(results)),
        r"\par\medskip",
        *_tabular(measures_table(results)),
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _tabular(rows: Rows) -> list[str]:
    # Names are in braces, or a leading [ or * would be an option of the line break before it.
    body = [[f"{{{_escaped(name)}}}", *map(_cell, cells)] for name, *cells in rows[1:]]
    return [
        rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}",
        r"\toprule",
        " & ".join(map(_escaped, rows[0])) + r" \\",
        r"\midrule",
        *(" & ".join(cells) + r" \\" for cells in body),
        r"\bottomrule",
        r"\end{tabular}",
    ]


def _cell(text: str | int) -> str:
    """Numbers are set as mathematics, and counts as text."""
    if isinstance(text, int) or not re.fullmatch(r"[-+0-9e.±,\[\] ]+", text):
        return _escaped(str(text))
    text = re.sub(r"e([-+]\d+)", lambda power: rf" \times 10^{{{int(power[1])}}}", text)
    return "${}$".format(text.removeprefix(r"1 \times ").replace("±", r"\pm").replace(" [", r"\;["))


def _escaped(text: str) -> str:
    return text.translate(_ESCAPES)
