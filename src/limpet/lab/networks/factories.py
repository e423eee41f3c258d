"""A user's function that builds a model or a backbone, named as `module:function`."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from limpet.errors import BadValueError
from limpet.lab.user_code.importing import import_module_of
from limpet.lab.user_code.source_digest import source_digest

ARGUMENTS = {"model": ("input_shape", "outputs", "hidden"), "backbone": ()}


class Factory(NamedTuple):
    build: Callable[..., Any]
    arguments: list[str]
    """Those of `ARGUMENTS` that it takes."""
    digest: str | None


# As each was first seen: its file may change afterwards, but the code that runs does not.
_SEEN: dict[tuple[Callable[..., Any], str], Factory] = {}


def find_factory(name: str, what: str = "model") -> Factory:
    module, function_name = import_module_of(name, what), name.partition(":")[2]
    build = getattr(module, function_name, None)
    if not callable(build):
        raise BadValueError(
            f"The module {module.__name__!r} has no function {function_name!r}. "
            f"Check the {what}'s name."
        )
    if (build, what) not in _SEEN:
        arguments = _arguments(build, name, what)
        _SEEN[build, what] = Factory(build, arguments, source_digest(module, function_name))
    return _SEEN[build, what]


def _arguments(build: Callable[..., Any], name: str, what: str) -> list[str]:
    signature = inspect.signature(build)
    taken = [argument for argument in ARGUMENTS[what] if argument in signature.parameters]
    try:
        signature.bind(**dict.fromkeys(taken))
    except TypeError as error:
        offered = ", ".join(ARGUMENTS[what])
        remedy = (
            f"A factory may ask for {offered}, by these names; give any other argument a default."
            if offered
            else "Give each of its arguments a default."
        )
        raise BadValueError(f"The {what} {name!r} can't be called ({error}). {remedy}") from error
    return taken
