"""Options that the commands for language models share."""

import math
from enum import StrEnum
from pathlib import Path
from typing import Annotated, NamedTuple

from typer import Argument, BadParameter, Option

MAX_DRIFT = 0.05
MAX_LENGTH = 512


def positive(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise BadParameter(f"expected a number above 0, but found {text!r}.")
    return number


class KeptFile(NamedTuple):
    name: str
    path: Path | None  # none for NAME=@0.1, which sets the limit of one of the model's own kinds
    max_drift: float | None


def kept_files(texts: list[str] | None) -> list[KeptFile]:
    files: dict[str, KeptFile] = {}
    for text in texts or []:
        name, _, file = text.partition("=")
        if not name or not file or name in files:
            raise BadParameter(
                f"expected NAME=FILE or NAME=FILE@0.01, with each name once, but found {text!r}.",
                param_hint="--keep",
            )
        limit = None
        if "@" in file and not Path(file).expanduser().exists():
            before, _, after = file.rpartition("@")
            if not before or Path(before).expanduser().exists():
                file, limit = before, positive(after)
        files[name] = KeptFile(name, Path(file).expanduser() if file else None, limit)
    return list(files.values())


class Precision(StrEnum):
    auto = "auto"
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


_LIMIT = "The limit on each kind's drift, in nats a token."
_FORMATS = "JSON Lines, JSON, CSV, Parquet or plain text."

Tuned = Annotated[str, Argument(help="A PEFT adapter or a whole model: a folder, or a Hub name.")]
Data = Annotated[Path, Argument(help=f"Examples of the task, as {_FORMATS}")]
Out = Annotated[Path, Option(metavar="DIR", help="A new or empty folder for the result.")]
Base = Annotated[
    str | None, Option(metavar="MODEL", help="The model before tuning. An adapter names its own.")
]
MaxDrift = Annotated[float, Option(parser=positive, metavar="NATS", help=_LIMIT)]
Kept = Annotated[
    list[str] | None,
    Option(
        "--keep",
        metavar="NAME=FILE[@LIMIT]",
        help="A further kind of input to hold within a limit. Repeatable. NAME=@LIMIT sets the "
        "limit of one of the model's own kinds.",
    ),
]
MaxLength = Annotated[int, Option(min=2, metavar="TOKENS", help="Longer examples are cut.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, metavar="N", help="Fixes the whole run.")]
Device = Annotated[str, Option(help="A torch device, such as cpu or cuda:1.")]
Dtype = Annotated[Precision, Option(help="auto is bfloat16 where the device is fast in it.")]
FourBit = Annotated[bool, Option("--load-in-4bit", help="Quantise the base model, as QLoRA does.")]
AsJson = Annotated[bool, Option("--json", help="Print the report as JSON, and nothing else.")]
