"""Options that the lab's commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from limpet.errors import BadValueError
from limpet.lab.values import key_spelling

DataDir = Annotated[
    Path | None, Option(envvar="LIMPET_DATA_DIR", help="Read data here; download none.")
]


def assigned(assignments: list[str]) -> dict[str, str]:
    """The last of a key counts. A row's name, between the dots of a key, stays as it was typed."""
    values = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise BadValueError(f"--set takes KEY=VALUE, such as rate=0.01; found {assignment!r}.")
        values[key if "." in key else key_spelling(key)] = value
    return values
