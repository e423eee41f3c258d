"""Writing a sweep's report and its companions."""

from pathlib import Path

from limpet.lab.reports.latex import latex_table
from limpet.lab.reports.spreadsheets import differences_csv, runs_csv, summary_csv
from limpet.lab.sweeps.results import Results, read_results
from limpet.support.writing import write_atomically


def report(folder: str | Path) -> Path:
    """Write the report of the sweep in this folder, finished or not, and return the page's path."""
    return write_report(read_results(folder), Path(folder).expanduser())


def write_report(results: Results, folder: Path) -> Path:
    # Here, so that `limpet --help` does not wait for matplotlib.
    from limpet.lab.reports.drawing import as_pdf
    from limpet.lab.reports.figures import FIGURES
    from limpet.lab.reports.page import report_page

    write_atomically(folder / "summary.csv", summary_csv(results))
    write_atomically(folder / "runs.csv", runs_csv(results))
    write_atomically(folder / "differences.csv", differences_csv(results))
    write_atomically(folder / "table.tex", latex_table(results).encode())
    figures = {}
    for name, draw in FIGURES.items():
        path = folder / "figures" / f"{name}.pdf"
        if (figure := draw(results.methods)) is None:
            path.unlink(missing_ok=True)  # that of an earlier experiment in this folder
        else:
            write_atomically(path, as_pdf(figure))
            figures[name] = figure
    write_atomically(folder / "report.html", report_page(results, figures).encode())
    return folder / "report.html"
