"""Mistakes in a user's subclass, which would otherwise show late or not at all."""

import inspect
from difflib import get_close_matches
from typing import Any

from limpet.errors import ExtensionError


def check_hooks(name: str, found: type, base: type) -> None:
    def refusal(problem: str) -> ExtensionError:
        return ExtensionError(f"The {base.__name__.lower()} {name!r} {problem}.")

    if not _takes(found, []):
        raise refusal("is made without arguments, so its __init__ can't ask for any")
    own, hooks = _functions(found), _functions(base)
    for key in own.keys() & hooks.keys():
        arguments = list(inspect.signature(hooks[key]).parameters)
        if own[key] is not hooks[key] and not _takes(inspect.getattr_static(found, key), arguments):
            raise refusal(f"must define its hook as {key}({', '.join(arguments)})")
    # A misspelled hook is never called, and the run would pass for one with it.
    bodies = [each for _, each in inspect.getmembers(found, inspect.isfunction)]
    called = {used for each in bodies for used in inspect.unwrap(each).__code__.co_names}
    unwritten = [key for key in hooks if own.get(key) is hooks[key]]
    for key in sorted(own.keys() - hooks.keys() - called):
        if near := get_close_matches(key, unwritten, n=1, cutoff=0.85):
            raise refusal(
                f"has {key!r}, which is no hook. Did you mean {near[0]!r}? If it is a helper, "
                "begin its name with an underscore"
            )


def _functions(owner: type) -> dict[str, Any]:
    members = inspect.getmembers(owner, inspect.isfunction)
    return {key: each for key, each in members if not key.startswith("_")}


def _takes(function: Any, arguments: list[str]) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return isinstance(function, staticmethod)  # which is not given `self`
    return True
