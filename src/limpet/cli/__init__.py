"""The `limpet` command, one file a subcommand. Torch is imported only once work starts."""

import sys
import warnings
from io import TextIOWrapper
from typing import Annotated

import typer

from limpet import __version__
from limpet.cli import catalogue, compare, demo, finetune, merge, repair, report, run, sweep
from limpet.errors import LimpetError
from limpet.lab import terminal

app = typer.Typer(
    help="Learn something new without forgetting.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"limpet {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


_MODELS = "Language models"
app.command("finetune", rich_help_panel=_MODELS)(finetune.finetune)
app.command("compare", rich_help_panel=_MODELS)(compare.compare)
app.command("repair", rich_help_panel=_MODELS)(repair.repair)
app.command("merge", rich_help_panel=_MODELS)(merge.merge)

_LAB = "Benchmarks of continual learning"
app.command("demo", rich_help_panel=_LAB)(demo.demo)
app.command("run", rich_help_panel=_LAB)(run.run_benchmark)
app.command("sweep", rich_help_panel=_LAB)(sweep.sweep_experiment)
app.command("report", rich_help_panel=_LAB)(report.report)
app.command("list", rich_help_panel=_LAB)(catalogue.list_choices)


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):  # a ± must not end a sweep under an ASCII locale
        sys.stdout.reconfigure(errors="replace")
    warnings.formatwarning = lambda message, *place, **line: f"Warning: {message}\n"
    try:
        app(prog_name="limpet")
    except (LimpetError, ValueError, OSError) as error:
        terminal.console(stderr=True).print(f"Error: {error}", style="red", soft_wrap=True)
        sys.exit(1)
