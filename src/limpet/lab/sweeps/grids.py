"""An experiment's lists and names as text. The readers follow `limpet.lab.values`."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from limpet.lab.values import penalty_strength, several, whole

MAX_RUNS = 20_000
MAX_NAME_LENGTH = 80

_seed = whole(0, 2**32 - 1)


def strength_list(value: Any) -> tuple[float, ...]:
    if not (strengths := several(penalty_strength)(value)):
        raise ValueError("at least one number")
    return tuple(sorted(set(strengths)))


def seed_list(value: Any) -> tuple[int, ...]:
    spans = several(_seed_span)(value)
    if not 0 < sum(map(len, spans)) <= MAX_RUNS:
        raise ValueError(f"1 to {MAX_RUNS:,} seeds")
    return tuple(sorted({seed for span in spans for seed in span}))


def spelled_seeds(seeds: Sequence[int]) -> str:
    """As `seed_list` reads them."""
    if len(seeds) > 2 and seeds[-1] - seeds[0] + 1 == len(seeds):
        return f"{seeds[0]}-{seeds[-1]}"
    return ", ".join(map(str, seeds))


def spelled_strengths(strengths: Sequence[float]) -> str:
    return ", ".join(f"{strength:g}" for strength in strengths)


def _seed_span(value: Any) -> range:
    ends = re.fullmatch(r"\s*(\d+)\s*[-–]\s*(\d+)\s*", str(value))
    try:
        first, last = map(_seed, ends.groups() if ends else (value, value))
    except ValueError as error:
        raise ValueError(f'{error}, or a range such as "1-30"') from None
    if last < first:
        raise ValueError('a rising range such as "1-30"')
    return range(first, last + 1)


def label(value: Any) -> str:
    name = " ".join(value.split()) if isinstance(value, str) else ""
    has_controls = any(unicodedata.category(each) in ("Cc", "Cs") for each in name)
    if has_controls or not 0 < len(name) <= MAX_NAME_LENGTH:
        raise ValueError(f"text of 1 to {MAX_NAME_LENGTH} printable characters")
    return name
