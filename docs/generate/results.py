"""Write docs/results.md and its pictures from the records in results/."""

from pathlib import Path
from statistics import fmean

import claims
import readings
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from matplotlib import rc_context

from limpet.lab import read_results
from limpet.lab.reports import drawing
from limpet.lab.reports.departures import published_accuracy
from limpet.lab.reports.figures import accuracy_against_strength
from limpet.lab.reports.published import PUBLISHED
from limpet.lab.reports.wording import caveats
from limpet.lab.runs.tuning import shipped_entries
from limpet.lab.sweeps.results import Results

DOCS = Path(__file__).parents[1]
PICTURED = {
    "No penalty (1 epoch a task)": ("permuted-online", "none"),
    "EWC, an anchor a task": ("permuted-mnist", "ewc-exact"),
    "Online EWC": ("permuted-mnist", "ewc-online"),
    "Hessian-free": ("permuted-mnist", "hf-momentum"),
    "Merged Kronecker, rotated": ("permuted-kronecker", "kronecker-rotated"),
}


def read_sweeps() -> dict[str, Results]:
    found = sorted((DOCS.parent / "results").glob("*/experiment.json"))
    return {file.parent.name: read_results(file.parent) for file in found}


def shared_strength(results: Results) -> float:
    """The strength with the best validation accuracy, averaged over all the methods."""
    return max(
        results.methods[0].tuning,
        key=lambda strength: fmean(
            row.tuning[strength].estimate("final_validation_accuracy").mean
            for row in results.methods
        ),
    )


def page() -> str:
    sweeps = read_sweeps()
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    return templates.get_template("results.md.jinja").render(
        sweeps=sweeps,
        findings=list(claims.findings(sweeps)),
        near=claims.NEAR,
        margins=claims.MARGINS,
        fits=readings.fits(sweeps),
        curves=PUBLISHED["split-mnist"].curves,
        tuned=shipped_entries(),
        published=published_accuracy,
        caveats=caveats,
        shared_strength=shared_strength,
    )


def draw() -> None:
    sweeps = read_sweeps()
    runs = {label: sweeps[name][row].final.finished for label, (name, row) in PICTURED.items()}
    figures = {
        "fifty-tasks.svg": drawing.accuracy_over_tasks(runs),
        "strengths.svg": accuracy_against_strength(sweeps["split-mnist-curve"].methods),
    }
    with rc_context({"svg.hashsalt": "limpet"}):
        for name, figure in figures.items():
            figure.savefig(DOCS / name, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    (DOCS / "results.md").write_text(page(), encoding="utf-8")
    draw()
