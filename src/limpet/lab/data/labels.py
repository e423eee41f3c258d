"""The order of a user's classes, and the labels that look like typos."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

_MISSING = {"", "nan", "null", "n/a", "<na>"}
_SHOWN = 10


def natural_order(labels: Sequence[Any]) -> list[Any]:
    """With numbers compared by value, also inside text: 2 before 10, and `a2` before `a10`."""
    if all(_number(label) is not None for label in labels):
        return sorted(labels, key=lambda label: (_number(label), label))
    return sorted(labels, key=lambda label: (_pieces(label), label))


def spelling_warnings(labels: Sequence[Any]) -> list[str]:
    """Nothing is merged or dropped, since that would be a guess: each stays a class."""
    texts = [label for label in labels if isinstance(label, str)]
    alike = defaultdict(list)
    for text in texts:
        number = _number(text)
        alike[_plain(text) if number is None else number].append(text)
    found: dict[str, list[Any]] = {
        "look like missing values": [
            text for text in texts if _plain(text) in _MISSING or text == "None"
        ],
        "differ only in case, spacing or spelling": [each for each in alike.values() if each[1:]],
    }
    return [
        f"The labels {some[:_SHOWN]} {fault}, and each is a class of its own. Correct them if that "
        "is not meant."
        for fault, some in found.items()
        if some
    ]


def _number(label: Any) -> float | None:
    if isinstance(label, int):
        return label
    if re.fullmatch(r"\s*[-+]?[0-9]{1,100}\s*", label):
        return int(label)  # a float would take long identifiers for equal
    is_decimal = re.fullmatch(r"\s*[-+]?[0-9]*\.[0-9]+\s*", label)
    return float(label) if is_decimal and math.isfinite(float(label)) else None


def _pieces(label: str) -> list[Any]:
    """Text that sorts as it is, but for its runs of digits, which sort by value."""
    runs = re.findall("([0-9]+)|(.)", label, re.DOTALL)
    return [(other or "0", len(digits.lstrip("0")), digits.lstrip("0")) for digits, other in runs]


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())
