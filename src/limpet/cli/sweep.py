"""`limpet sweep`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from limpet.cli.lab_options import DataDir, assigned
from limpet.errors import BadValueError
from limpet.lab import terminal
from limpet.lab.reports.tables import show_results
from limpet.lab.sweeps.display import show_plan
from limpet.lab.sweeps.reading import read_for_folder
from limpet.lab.sweeps.sweeping import sweep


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
    plan = read_for_folder(experiment, assigned(assignments or []), out)
    if dry_run:
        from limpet.lab.sweeps.dry_run import check_sweep  # imports torch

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
