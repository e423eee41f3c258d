"""Readers of one setting's value, as Python, TOML or JSON holds it or as a user types it.

Each returns the value in its one canonical form, or raises `ValueError` with what it expected,
which `checked` turns into the error that the user sees.
"""

import math
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from typing import Any

from limpet.errors import BadValueError, LimpetError

Reader = Callable[[Any], Any]

_LONGEST_RANGE = 100_000


def key_spelling(typed: str) -> str:
    """The one rule for keys, in files, in `--set` and in Python."""
    return typed.strip().lower().replace("-", "_").replace(" ", "_")


def unknown(what: str, name: str, known: Iterable[str], advice: str = "") -> BadValueError:
    """The error for a name that is not among the known ones."""
    known = list(known)
    nearest = get_close_matches(name.lower(), known, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    message = f"Unknown {what} {name!r}.{hint} Choose from: {', '.join(known)}. {advice}"
    return BadValueError(message.rstrip())


def checked(name: str, reader: Reader, value: Any) -> Any:
    """What the reader makes of a value, or an error that names both."""
    try:
        return reader(value)
    except ValueError as expected:
        raise BadValueError(f"{name} must be {expected}; found {value!r:.200}.") from None


@contextmanager
def explained(before: str = "", after: str = "") -> Iterator[None]:
    """Say where a refusal arose. It keeps its class, if that is one of ours."""
    try:
        yield
    except ValueError as error:
        kind = type(error) if isinstance(error, LimpetError) else BadValueError
        raise kind(f"{before}{error}{after}") from error


def number(expected: str, accepts: Callable[[float], bool]) -> Reader:
    def read(value: Any) -> float:
        try:
            result = float(value)
        except (TypeError, ValueError, OverflowError):
            raise ValueError(expected) from None
        if isinstance(value, bool) or not math.isfinite(result) or not accepts(result):
            raise ValueError(expected)
        return result

    return read


def whole(least: int = 1, most: int = 10**9) -> Reader:
    read = number(
        f"a whole number from {least} to {most:,}",
        lambda value: value.is_integer() and least <= value <= most,
    )
    return lambda value: int(read(value))


positive = number("a number above 0", lambda value: value > 0)
non_negative = number("a number, 0 or more", lambda value: value >= 0)
# Well inside float32, in which the penalty's weight is applied.
penalty_strength = number("a number, 0 or more, up to 1e30", lambda value: 0 <= value <= 1e30)
fraction = number("a number from 0 to below 1", lambda value: 0 <= value < 1)


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("a name")
    return value


def function_name(value: Any) -> str:
    """`module:function`, from that text or from the function itself."""
    if callable(value):
        value = f"{value.__module__}:{getattr(value, '__qualname__', '')}"
    module, _, function = str(value).strip().partition(":")
    if module.endswith(".py") or not all(map(str.isidentifier, [*module.split("."), function])):
        raise ValueError("a function at the top level of a module, such as my_models:small_cnn")
    return f"{module}:{function}"


def names_function(name: str) -> bool:
    """As against a path, which may hold a colon too."""
    return ":" in name and not {"/", "\\"} & set(name)


def function_or_place(value: Any) -> str:
    """`module:function`, a path, or a name on a hub."""
    name = os.fspath(value).strip() if isinstance(value, str | os.PathLike) else ""
    if callable(value) or names_function(name):
        return function_name(value)
    if not name:
        raise ValueError("a model's name on the Hugging Face Hub, a folder or module:function")
    return name


def choice(*options: str) -> Reader:
    def read(value: Any) -> str:
        word = str(value).strip().lower()
        if word not in options:
            raise ValueError(f"one of {', '.join(options)}")
        return word

    return read


def flag(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "1", "false", "no", "0"):
        raise ValueError("true or false")
    return word in ("true", "yes", "1")


def optional(reader: Reader) -> Reader:
    def read(value: Any) -> Any:
        if str(value).strip().lower() == "none":  # TOML has no null
            return None
        try:
            return reader(value)
        except ValueError as error:
            raise ValueError(f"{error}, or none") from None

    return read


def named_values(value: Any) -> tuple[tuple[str, Any], ...] | None:
    """A mapping, in a form that can be hashed."""
    try:
        pairs = tuple(sorted(dict(value).items()))
    except (TypeError, ValueError):
        raise ValueError("a table of names and values") from None
    if not all(isinstance(each, bool | int | float | str) for pair in pairs for each in pair):
        raise ValueError("a table of numbers, strings and booleans")
    return pairs or None


def as_in_a_file(value: Any) -> Any:
    """Text in TOML's brackets or quotes as a list. Anything else stays as it is."""
    if isinstance(value, str) and (typed := value.strip()).startswith(("[", '"', "'")):
        with suppress(ValueError, RecursionError):
            return tomllib.loads(f"a = {typed}" if typed[0] == "[" else f"a = [{typed}]")["a"]
    return value


def several(reader: Reader) -> Reader:
    def read(value: Any) -> tuple[Any, ...]:
        value = as_in_a_file(value)
        if isinstance(value, str) and re.search(r"\d,0\d\d\b", value):
            raise ValueError("written without commas inside a number, such as 1000 or 1e3")
        items = value.split(",") if isinstance(value, str) else value
        items = items.tolist() if hasattr(items, "tolist") else items  # NumPy's and torch's arrays
        if isinstance(items, range) and items[_LONGEST_RANGE:]:
            raise ValueError(f"a range of at most {_LONGEST_RANGE:,} numbers")
        if not isinstance(items, list | tuple | range):
            items = [items]
        try:
            return tuple(reader(item) for item in items)
        except ValueError as error:
            raise ValueError(f"{error}, or several with commas between them") from None

    return read


def one_or_several(reader: Reader) -> Reader:
    def read(value: Any) -> Any:
        items = several(reader)(value)
        return items[0] if len(items) == 1 else items

    return read
