"""A user's function that builds a model or a backbone, named as `module:function`."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from limpet.errors import BadValueError
from limpet.lab.user_code.code_digest import code_digest
from limpet.lab.user_code.importing import find_function

ARGUMENTS = {"model": ("input_shape", "outputs", "hidden"), "backbone": ()}


class Factory(NamedTuple):
    build: Callable[..., Any]
    arguments: list[str]
    """Those of `ARGUMENTS` that it takes."""
    digest: str


def find_factory(name: str, what: str = "model") -> Factory:
    build = find_function(name, what)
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
    return Factory(build, taken, code_digest(name, build))
