"""A user's model factory, named as `module:function`."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from limpet.lab.user_code.importing import import_module_of
from limpet.lab.user_code.source_digest import source_digest

ARGUMENTS = ("input_shape", "outputs", "hidden")


class Factory(NamedTuple):
    build: Callable[..., Any]
    arguments: list[str]
    """Those of `ARGUMENTS` that it takes."""
    digest: str | None


# As each was first seen: its file may change afterwards, but the code that runs does not.
_SEEN: dict[Callable[..., Any], Factory] = {}


def find_factory(name: str) -> Factory:
    module, function_name = import_module_of(name, "model"), name.partition(":")[2]
    build = getattr(module, function_name, None)
    if not callable(build):
        raise ValueError(
            f"The module {module.__name__!r} has no function {function_name!r}. "
            "Check the model's name."
        )
    if build not in _SEEN:
        _SEEN[build] = Factory(build, _arguments(build, name), source_digest(module, function_name))
    return _SEEN[build]


def _arguments(build: Callable[..., Any], name: str) -> list[str]:
    signature = inspect.signature(build)
    taken = [argument for argument in ARGUMENTS if argument in signature.parameters]
    try:
        signature.bind(**dict.fromkeys(taken))
    except TypeError as error:
        raise ValueError(
            f"The model {name!r} can't be called ({error}). A factory may ask for "
            f"{', '.join(ARGUMENTS)}, by these names; give any other argument a default."
        ) from error
    return taken
