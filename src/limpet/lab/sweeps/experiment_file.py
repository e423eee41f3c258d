"""Finding an experiment's TOML file, and turning it into a table."""

import re
import tomllib
from pathlib import Path
from typing import Any

from limpet.errors import BadValueError, UnreadableError
from limpet.lab.values import unknown

MAX_BYTES = 64 * 2**10
MAX_LINE_LENGTH = 5000  # the parser's memory grows with the square of a dotted key's length

SHIPPED = {path.stem: path for path in sorted(Path(__file__).with_name("shipped").glob("*.toml"))}


def locate(name: str | Path) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if str(name).lower() in SHIPPED:
        return SHIPPED[str(name).lower()]
    raise BadValueError(f"There is no file {path}. {unknown('experiment', str(name), SHIPPED)}")


def read_table(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise UnreadableError(f"It is past the limit of {MAX_BYTES:,} bytes. Is it the right file?")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UnreadableError(f"It is not UTF-8 text ({error}). Save it as UTF-8.") from error
    lines = text.split("\n")
    if max(map(len, lines)) > MAX_LINE_LENGTH:
        raise UnreadableError(
            f"A line is past the limit of {MAX_LINE_LENGTH:,} characters. Break it up."
        )
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise UnreadableError("Its brackets are nested too deeply. Write plain lists.") from None
    except ValueError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = f" The line reads {lines[int(place[1]) - 1].strip()!r:.200}." if place else ""
        raise UnreadableError(
            f"It is not valid TOML: {error}.{line} Write `key = value` once for each key, with "
            "text in straight quotes, paths with forward slashes, and true and false in lower case."
        ) from error
