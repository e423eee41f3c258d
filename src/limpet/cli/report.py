"""`limpet report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from limpet.lab import terminal
from limpet.lab.reports.reporting import write_report
from limpet.lab.reports.tables import show_results
from limpet.lab.sweeps.results import read_results


def report(
    folder: Annotated[Path, Argument(help="The --out of a sweep, finished or not.")],
) -> None:
    """Write report.html, with CSV files, a LaTeX table and PDF figures beside it."""
    results = read_results(folder)
    page = write_report(results, folder.expanduser())
    show_results(results)
    terminal.console().print(f"Report: {page}", soft_wrap=True)
