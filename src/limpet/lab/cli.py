"""The `limpet` command. Torch is imported only once a run starts."""

import json
import sys
import warnings
from contextlib import redirect_stdout
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from limpet.errors import BadValueError, LimpetError
from limpet.lab import terminal
from limpet.lab.catalogue import show_catalogue
from limpet.lab.reports.reporting import write_report
from limpet.lab.runs.resolving import resolve
from limpet.lab.runs.running import run
from limpet.lab.sweeps.display import show_plan, show_results
from limpet.lab.sweeps.dry_run import check_sweep
from limpet.lab.sweeps.keys import canonical
from limpet.lab.sweeps.reading import read_experiment
from limpet.lab.sweeps.results import read_results
from limpet.lab.sweeps.sweeping import sweep
from limpet.lab.user_code.importing import importing_from
from limpet.lab.values import key_spelling

app = typer.Typer(
    help="Compare ways of learning new tasks without forgetting the old ones.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

DataDir = Annotated[
    Path | None, Option(envvar="LIMPET_DATA_DIR", help="Read data here; download none.")
]


@app.command()
def demo(
    out: Annotated[Path, Option(help="Folder for report.html.")] = Path("limpet-demo"),
) -> None:
    """Show forgetting with and without a penalty, offline and in under a minute."""
    from limpet.lab.demo import run_demo  # matplotlib would slow `--help` down

    run_demo(out)


@app.command("run")
def run_benchmark(
    benchmark: Annotated[str, Argument(help="One that `limpet list` shows, or module:Class.")],
    method: Annotated[
        str, Option(help="One that `limpet list` shows, or module:Class. Join several with +.")
    ] = "ewc-exact",
    strength: Annotated[float | None, Option(help="Weight of the penalty.")] = None,
    seed: Annotated[int | None, Option(help="Fixes the whole run. 0 unless given.")] = None,
    tasks: Annotated[int | None, Option(help="Number of tasks.")] = None,
    epochs: Annotated[int | None, Option(help="Passes over each task's data.")] = None,
    steps: Annotated[int | None, Option(help="Steps a task, in place of epochs.")] = None,
    hidden: Annotated[str | None, Option(help="Hidden widths, such as 100,100.")] = None,
    train_classes: Annotated[
        str | None, Option(metavar="current|all", help="Outputs in the training softmax.")
    ] = None,
    data_dir: DataDir = None,
    device: Annotated[str, Option(help="A torch device, such as cuda:0.")] = "cpu",
    as_json: Annotated[bool, Option("--json", help="Print the run's record alone.")] = False,
    calibrate: Annotated[
        bool, Option("--calibrate", help="Scale the curvature to the Fisher's trace.")
    ] = False,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Any setting that `limpet list` shows."),
    ] = None,
) -> None:
    """Run one method on one benchmark, by default with the published protocol."""
    options = {
        "strength": strength,
        "seed": seed,
        "tasks": tasks,
        "epochs": epochs,
        "steps": steps,
        "hidden": hidden,
        "train_classes": train_classes,
        "calibrate": calibrate or None,
    }
    choices = _run_choices(options, _assigned(assignments or []))
    has_own_code = choices.keys() & {"model", "backbone"} or ":" in benchmark + method
    code_folder = Path.cwd() if has_own_code else None
    with importing_from(code_folder), redirect_stdout(sys.stderr if as_json else sys.stdout):
        settings = resolve(benchmark, method, **choices)
        terminal.console().print(terminal.announcement(settings), soft_wrap=True)
        with terminal.progress_bar(method) as progress:
            record = run(settings, data_dir=data_dir, device=device, progress=progress)
    if as_json:
        print(json.dumps(record, allow_nan=False))
    else:
        terminal.show_record(record)


@app.command("sweep")
def sweep_experiment(
    experiment: Annotated[str, Argument(help="A TOML file, or one that `limpet list` shows.")],
    out: Annotated[
        Path | None, Option(help="Folder for the records. Runs found there are not repeated.")
    ] = None,
    workers: Annotated[
        int | None, Option(help="Processes on this machine. 1 unless given.")
    ] = None,
    cluster: Annotated[
        str | None, Option(metavar="ADDRESS", help="A Dask scheduler, in place of --workers.")
    ] = None,
    data_dir: DataDir = None,
    device: Annotated[
        str | None, Option(help="cpu, or a list such as cuda:0,cuda:1. Every GPU unless given.")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Override a key of the experiment."),
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check all that a sweep would, and count its runs.")
    ] = False,
) -> None:
    """Compare methods over strengths and seeds. Start it again to resume."""
    plan = read_experiment(experiment, **_assigned(assignments or []))
    if dry_run:
        notes = check_sweep(
            plan, out, workers=workers, cluster=cluster, data_dir=data_dir, device=device
        )
        show_plan(plan, notes)
        return
    if out is None:
        raise BadValueError("Name a folder for the records with --out.")
    results = sweep(plan, out, workers=workers, cluster=cluster, data_dir=data_dir, device=device)
    show_results(results)
    if results.missing:
        raise BadValueError("Some runs failed. Mend the cause and start again: only those are run.")
    terminal.console().print(f"For tables and figures: limpet report {out}", soft_wrap=True)


@app.command()
def report(
    folder: Annotated[Path, Argument(help="The --out of a sweep, finished or not.")],
) -> None:
    """Write report.html, with CSV files, a LaTeX table and PDF figures beside it."""
    results = read_results(folder)
    page = write_report(results, folder.expanduser())
    show_results(results)
    terminal.console().print(f"Report: {page}", soft_wrap=True)


@app.command("list")
def list_choices() -> None:
    """List the benchmarks, methods, settings and experiments."""
    show_catalogue()


def _assigned(assignments: list[str]) -> dict[str, str]:
    """The last of a key counts. A row's name, between the dots of a key, stays as it was typed."""
    assigned = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise BadValueError(f"--set takes KEY=VALUE, such as rate=0.01; found {assignment!r}.")
        assigned[key if "." in key else key_spelling(key)] = value
    return assigned


def _run_choices(options: dict[str, Any], assigned: dict[str, str]) -> dict[str, Any]:
    choices = {key: value for key, value in options.items() if value is not None}
    singulars = {canonical(key): key for key in options}
    for spelling, value in assigned.items():
        key = singulars.get(spelling, spelling)
        if options.get(key) is not None:
            raise BadValueError(f"{key} is given both as an option and with --set. Give it once.")
        choices[key] = value
    return choices


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):  # a ± must not end a sweep under an ASCII locale
        sys.stdout.reconfigure(errors="replace")
    warnings.formatwarning = lambda message, *place, **line: f"Warning: {message}\n"
    try:
        app()
    except (LimpetError, ValueError, OSError) as error:
        terminal.console(stderr=True).print(f"Error: {error}", style="red", soft_wrap=True)
        sys.exit(1)
