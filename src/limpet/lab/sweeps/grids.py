"""The types of an experiment's lists and names."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, PlainValidator

from limpet.lab.values import Seed, Several, Strength, checked

MAX_RUNS = 20_000
MAX_NAME_LENGTH = 80


def format_seeds(seeds: Sequence[int]) -> str:
    if len(seeds) > 2 and seeds[-1] - seeds[0] + 1 == len(seeds):
        return f"{seeds[0]}-{seeds[-1]}"
    return ", ".join(map(str, seeds))


def _sorted(strengths: Sequence[float]) -> tuple[float, ...]:
    if not strengths:
        raise ValueError("at least one number")
    return tuple(sorted(set(strengths)))


def _seeds(value: Any) -> tuple[int, ...]:
    spans = []
    for item in checked("seeds", Several[Any], value):
        ends = re.fullmatch(r"\s*(\d+)\s*[-–]\s*(\d+)\s*", str(item))
        try:
            first, last = checked("seeds", Several[Seed], ends.groups() if ends else (item, item))
        except ValueError:
            raise ValueError('integers from 0 to below 2³², or ranges such as "1-30"') from None
        spans.append(range(first, last + 1))
    if not (all(spans) and 0 < sum(map(len, spans)) <= MAX_RUNS):
        raise ValueError(f"1 to {MAX_RUNS:,} seeds, with any range rising")
    return tuple(sorted({seed for span in spans for seed in span}))


def _label(value: Any) -> str:
    name = " ".join(value.split()) if isinstance(value, str) else ""
    has_controls = any(unicodedata.category(each) in ("Cc", "Cs") for each in name)
    if has_controls or not 0 < len(name) <= MAX_NAME_LENGTH:
        raise ValueError(f"text of 1 to {MAX_NAME_LENGTH} printable characters")
    return name


Strengths = Annotated[Several[Strength], AfterValidator(_sorted)]
Seeds = Annotated[tuple[int, ...], PlainValidator(_seeds)]
Label = Annotated[str, BeforeValidator(_label)]
