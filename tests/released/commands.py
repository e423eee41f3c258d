"""Running the `limpet` command in this process."""

import re
import sys
import tomllib
from contextlib import redirect_stdout, suppress
from io import StringIO
from pathlib import Path
from pkgutil import resolve_name
from unittest.mock import patch


def command(*arguments):
    """What the command prints."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
    with (
        patch.object(sys, "argv", ["limpet", *arguments]),
        redirect_stdout(StringIO()) as printed,
        suppress(SystemExit),
    ):
        resolve_name(project["project"]["scripts"]["limpet"])()
    return re.sub(r"\x1b\[[\d;]*m", "", printed.getvalue())
