"""`limpet run`."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from limpet.cli.lab_options import DataDir, assigned
from limpet.errors import BadValueError
from limpet.lab import terminal
from limpet.lab.runs.resolving import resolve
from limpet.lab.runs.running import run
from limpet.lab.sweeps.keys import canonical
from limpet.lab.user_code.importing import importing_from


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
    checkpoint: Annotated[
        Path | None, Option(help="A file that the run saves its state to, and resumes from.")
    ] = None,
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
    choices = _run_choices(options, assigned(assignments or []))
    has_own_code = choices.keys() & {"model", "backbone"} or ":" in benchmark + method
    code_folder = Path.cwd() if has_own_code else None
    with importing_from(code_folder), redirect_stdout(sys.stderr if as_json else sys.stdout):
        settings = resolve(benchmark, method, **choices)
        terminal.console().print(terminal.announcement(settings), soft_wrap=True)
        with terminal.progress_bar(method) as progress:
            record = run(
                settings, data_dir=data_dir, device=device, progress=progress, checkpoint=checkpoint
            )
    if as_json:
        print(json.dumps(record, allow_nan=False))
    else:
        terminal.show_record(record)


def _run_choices(options: dict[str, Any], assignments: dict[str, str]) -> dict[str, Any]:
    choices = {key: value for key, value in options.items() if value is not None}
    singulars = {canonical(key): key for key in options}
    for spelling, value in assignments.items():
        key = singulars.get(spelling, spelling)
        if options.get(key) is not None:
            raise BadValueError(f"{key} is given both as an option and with --set. Give it once.")
        choices[key] = value
    return choices
