"""The results as a LaTeX table, for `\\input` in a paper that loads booktabs."""

from limpet.lab.reports.departures import published_accuracy
from limpet.lab.reports.wording import caveats, protocol
from limpet.lab.sweeps.estimates import Estimate
from limpet.lab.sweeps.results import MethodResult, Results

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
        "\n": " ",
    }
)


def latex_table(results: Results) -> str:
    has_published = any(map(published_accuracy, results.methods))
    columns = 5 if has_published else 4
    heading = ["Method", "Strength", r"Accuracy (\%)", "Seeds", r"Published (\%)"]
    caption = [
        f"{results.experiment.title}.",
        "Test accuracy after the last task, mean ± standard error over seeds.",
        protocol(results),
        *caveats(results),
    ]
    lines = [
        r"% Needs \usepackage{booktabs}.",
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_escaped(' '.join(caption))}}}",
        rf"\begin{{tabular}}{{l{'r' * (columns - 1)}}}",
        r"\toprule",
        " & ".join(heading[:columns]) + r" \\",
        r"\midrule",
        *(" & ".join(_cells(method)[:columns]) + r" \\" for method in results.methods),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _cells(method: MethodResult) -> list[str]:
    strength = "--"
    if method.entry.has_strength and method.strength is not None:
        digits, _, power = f"{method.strength:g}".partition("e")
        factor = "" if digits == "1" else rf"{digits} \times "
        strength = f"${factor}10^{{{int(power)}}}$" if power else f"${digits}$"
    return [
        # In braces, or a leading [ or * would be read as an option of the line break before it.
        f"{{{_escaped(method.name)}}}",
        strength,
        _estimate(method.accuracy),
        str(len(method.final.finished)),
        _estimate(published_accuracy(method)),
    ]


def _estimate(value: Estimate | None) -> str:
    return "--" if value is None else "${}$".format(str(value).replace("±", r"\pm"))


def _escaped(text: str) -> str:
    return text.translate(_ESCAPES)
