"""The types of settings, which pydantic converts from Python, TOML, JSON or typed text."""

import os
import re
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from functools import lru_cache
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from limpet.errors import BadValueError, LimpetError

T = TypeVar("T")

_LONGEST_RANGE = 100_000
_adapter = lru_cache(256)(TypeAdapter)


def checked(name: str, kind: Any, value: Any) -> Any:
    """The value converted to the type `kind`, or an error that names both."""
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        expected = re.sub(r"^(Value error,|\w+ should be) ", "", error.errors()[0]["msg"])
        raise BadValueError(f"{name} must be {expected}; found {value!r:.200}.") from None


def checked_or_none(name: str, kind: Any, value: Any) -> Any:
    return None if _word(value) == "none" else checked(name, kind, value)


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


@contextmanager
def explained(before: str = "", after: str = "") -> Iterator[None]:
    """Add context to a `ValueError`. It keeps its class, if that is one of ours."""
    try:
        yield
    except ValueError as error:
        kind = type(error) if isinstance(error, LimpetError) else BadValueError
        raise kind(f"{before}{error}{after}") from error


def names_function(name: str) -> bool:
    """Whether it is `module:function`. A path may hold a colon too."""
    return ":" in name and not {"/", "\\"} & set(name)


def toml_list(value: Any) -> Any:
    """Text in TOML's brackets or quotes as a list. Anything else stays as it is."""
    if isinstance(value, str) and (typed := value.strip()).startswith(("[", '"', "'")):
        with suppress(ValueError, RecursionError):
            return tomllib.loads(f"a = {typed}" if typed[0] == "[" else f"a = [{typed}]")["a"]
    return value


def _items(value: Any) -> Any:
    value = toml_list(value)
    if isinstance(value, str) and re.search(r"\d,0\d\d\b", value):
        raise ValueError("written without commas inside a number, such as 1000 or 1e3")
    items = value.split(",") if isinstance(value, str) else value
    items = items.tolist() if hasattr(items, "tolist") else items  # NumPy's and torch's arrays
    if isinstance(items, range) and items[_LONGEST_RANGE:]:
        raise ValueError(f"a range of at most {_LONGEST_RANGE:,} numbers")
    return items if isinstance(items, list | tuple | range) else [items]


def _number(value: Any) -> float:
    """Unlike pydantic's own rule, 1e3 is an integer, and True is no number."""
    if not isinstance(value, bool):
        with suppress(TypeError, ValueError, OverflowError):
            return float(value)
    raise ValueError("a number")


def _word(value: Any) -> str:
    return str(value).strip().lower()


def _qualified_name(value: Any) -> str:
    if callable(value):
        value = f"{value.__module__}:{getattr(value, '__qualname__', '')}"
    module, _, name = str(value).strip().partition(":")
    if module.endswith(".py") or not all(map(str.isidentifier, [*module.split("."), name])):
        raise ValueError("a function or class at the top level of a module, such as my_module:name")
    return f"{module}:{name}"


def _backbone_name(value: Any) -> str:
    name = os.fspath(value).strip() if isinstance(value, str | os.PathLike) else ""
    if callable(value) or names_function(name):
        return _qualified_name(value)
    if not name:
        raise ValueError("a model's name on the Hugging Face Hub, a folder or module:function")
    return name


Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_number)]
Positive = Annotated[Number, Field(gt=0)]
Fraction = Annotated[Number, Field(ge=0, lt=1)]
Strength = Annotated[Number, Field(ge=0, le=1e30)]  # the penalty's weight is applied in float32
Integer = Annotated[int, BeforeValidator(_number)]
Count = Annotated[Integer, Field(ge=1, le=10**9)]
Seed = Annotated[Integer, Field(ge=0, lt=2**32)]
Flag = Annotated[bool, BeforeValidator(_word)]
Choice = Annotated[T, BeforeValidator(_word)]
Several = Annotated[tuple[T, ...], BeforeValidator(_items)]
# TOML has no null.
OrNone = Annotated[T | None, BeforeValidator(lambda each: None if _word(each) == "none" else each)]
QualifiedName = Annotated[str, BeforeValidator(_qualified_name)]
BackboneName = Annotated[str, BeforeValidator(_backbone_name)]
Scenario = Choice[Literal["task-incremental", "class-incremental", "domain-incremental"]]
Anchors = Choice[Literal["latest", "each"]]
