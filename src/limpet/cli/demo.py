"""`limpet demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option


def demo(
    out: Annotated[Path, Option(help="Folder for report.html.")] = Path("limpet-demo"),
) -> None:
    """Show forgetting with and without a penalty, offline and in under a minute."""
    from limpet.lab.demo import run_demo  # matplotlib would slow `--help` down

    run_demo(out)
