"""What the command line shows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

from limpet.lab.benchmarks.finding import find_benchmark
from limpet.lab.records import Record
from limpet.lab.settings import Settings

_LARGEST_MATRIX = 10
_SOURCES = {
    "given": "as given",
    "tuned": "tuned on validation data",
    "guess": "a guess, not tuned for this run: try others with --strength",
}
SCENARIOS = {
    "task-incremental": "the task is known at test time",
    "domain-incremental": "one head, no task given at test time",
    "class-incremental": "one head, tested over all classes with no task given",
}


def console(*, stderr: bool = False) -> Console:
    # Without markup, brackets in a user's path or value stay as they were typed.
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


@contextmanager
def progress_bar(label: str = "") -> Iterator[Callable[..., None]]:
    """A bar on standard error, if that is a terminal. Gives a function that updates it."""
    errors = console(stderr=True)
    columns = (
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as bars:
        bar = bars.add_task(label, total=1.0)
        yield lambda done, text=label: bars.update(bar, completed=done, description=text)


def announcement(settings: Settings) -> str:
    scenario = find_benchmark(settings.benchmark).benchmark.scenario
    lines = [
        f"{settings.benchmark} with {settings.method}, seed {settings.seed}",
        f"Scenario: {scenario} ({SCENARIOS[scenario]})",
        f"Training softmax: {settings.train_classes} classes",
    ]
    if settings.strength_source is not None:
        lines.append(f"Strength: {settings.strength:g} ({_SOURCES[settings.strength_source]})")
    return "\n".join(lines)


def show_record(record: Record) -> None:
    out = console()
    if record["accuracy"]:
        out.print(_accuracy_table(record))
    out.print(summary_table([record]))
    further = {
        "Pooled accuracy: {:.2f}%": record["pooled_accuracy"],
        "Backward transfer: {:+z.2f}": record["backward_transfer"],
        "Forward transfer: {:+z.2f}": record["forward_transfer"],
    }
    if shown := [form.format(score) for form, score in further.items() if score is not None]:
        out.print("   ".join(shown), soft_wrap=True)
    if record.get("final_validation_accuracy") is not None:
        out.print(f"Final validation accuracy: {record['final_validation_accuracy']:.2f}%")
    if record["curvature"]:
        out.print(f"Curvature: {record['curvature']}")
    settings = record["settings"]
    if record["scenario"] == "class-incremental" and settings["tasks"] > 1:
        out.print(
            f"A network that knows only its last task scores about {100 / settings['tasks']:.0f}% "
            "in this scenario. Compare with --method none."
        )
    for warning in record["warnings"]:
        out.print(f"Warning: {warning}", style="yellow")
    if record["divergence"]:
        out.print(
            f"Diverged. {record['divergence']} Lower the strength or learning rate.", style="red"
        )


def summary_table(records: Sequence[Record]) -> Table:
    rows = table(
        "Method", "Final %", "Avg. incremental %", "Forgetting", "Memory", "Seconds", numeric=True
    )
    for record in records:
        scores = (record[key] for key in ("final_accuracy", "mean_accuracy", "peak_forgetting"))
        rows.add_row(
            record["settings"]["method"],
            *("diverged" if score is None else f"{score:.2f}" for score in scores),
            decimal(record["state_bytes"]),
            f"{record['seconds']['total']:.1f}",
        )
    return rows


def _accuracy_table(record: Record) -> Table:
    accuracy, tasks = record["accuracy"], record["settings"]["tasks"]
    if tasks > _LARGEST_MATRIX:
        rows = table("Task", "Just trained, %", f"After task {len(accuracy)}, %", numeric=True)
        for task, row in enumerate(accuracy):
            rows.add_row(str(task + 1), f"{row[task]:.1f}", f"{accuracy[-1][task]:.1f}")
        return rows
    rows = table("After", *(str(task + 1) for task in range(tasks)), numeric=True)
    rows.title = "Test accuracy on each task, %"
    rows.collapse_padding = True
    for trained, row in enumerate(accuracy):
        rows.add_row(f"task {trained + 1}", *(f"{cell:.1f}" for cell in row[: trained + 1]))
    return rows


def table(first: str, *others: str, numeric: bool = False) -> Table:
    rows = Table(box=box.SIMPLE_HEAD)
    rows.add_column(first, no_wrap=True)
    for heading in others:
        rows.add_column(heading, justify="right" if numeric else "left")
    return rows
