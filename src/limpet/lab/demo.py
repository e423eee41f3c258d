"""`limpet demo`: forgetting with and without a penalty, offline and in seconds."""

from collections.abc import Mapping
from pathlib import Path

from limpet.errors import FileError
from limpet.lab import terminal
from limpet.lab.records import Record
from limpet.lab.reports.drawing import accuracy_matrices, accuracy_over_tasks, data_url
from limpet.lab.reports.templating import render
from limpet.lab.runs.resolving import resolve
from limpet.lab.runs.running import run
from limpet.support.writing import write_atomically

BENCHMARK = "permuted-digits"
LABELS = {"none": "No penalty", "ewc-exact": "EWC", "kronecker-merged": "Merged Kronecker"}


def run_demo(out: Path) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FileError(
            f"Could not make the folder {out} ({error.strerror}). Choose another with --out."
        ) from error
    console = terminal.console()
    console.print(
        "One network learns to read digits ten times over, each time with the pixels in a new "
        "order, and never sees an old task again."
    )
    records = {}
    for method, label in LABELS.items():
        with terminal.progress_bar(label) as progress:
            records[label] = run(resolve(BENCHMARK, method), progress=progress)
    console.print(terminal.summary_table(list(records.values())))
    console.print(
        "Final: accuracy over all tasks at the end. Avg. incremental: its mean after each task.\n"
        "Forgetting: the points that a task lost from its peak."
    )
    report = out / "report.html"
    write_atomically(report, demo_page(records).encode())
    console.print(f"Plots: {report}", soft_wrap=True)


def demo_page(records: Mapping[str, Record]) -> str:
    runs = {label: [record] for label, record in records.items()}
    return render(
        "demo.html",
        records=records,
        curves=data_url(accuracy_over_tasks(runs)),
        matrices=data_url(accuracy_matrices(runs)),
    )
