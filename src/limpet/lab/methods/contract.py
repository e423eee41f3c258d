"""Mistakes in a user's method, which would otherwise show late or not at all."""

import inspect
from difflib import get_close_matches
from typing import Any

from limpet.errors import ExtensionError
from limpet.lab.methods.base import Method
from limpet.lab.settings import SETTABLE_KEYS

_HOOKS = {
    name: list(inspect.signature(hook).parameters)
    for name, hook in vars(Method).items()
    if inspect.isfunction(hook)
}


def check_method(name: str, method: type[Method]) -> None:
    def refuse(problem: str) -> ExtensionError:
        return ExtensionError(f"The method {name!r} {problem}.")

    if hasattr(method, "settings") or not method.defaults.keys() <= set(SETTABLE_KEYS):
        raise refuse(
            "misplaces a setting. Put those that `limpet list` shows under `defaults` and its own "
            "under `options`; `settings` is set by the lab"
        )
    if not _takes(method, []):
        raise refuse("is made without arguments. Declare its settings under `options`")
    for hook, arguments in _HOOKS.items():
        if not _takes(inspect.getattr_static(method, hook), arguments):
            raise refuse(f"must define its hook as {hook}({', '.join(arguments)})")
    # A misspelled hook is never called, and the run would pass for the method's.
    own = dict(inspect.getmembers(method, inspect.isfunction))
    called = {used for each in own.values() for used in each.__code__.co_names}
    unwritten = [hook for hook in _HOOKS if not method.overrides(hook)]
    for key in sorted(own.keys() - _HOOKS.keys() - called):
        if key[0] != "_" and (near := get_close_matches(key, unwritten, n=1, cutoff=0.85)):
            raise refuse(
                f"has {key!r}, which is no hook. Did you mean {near[0]!r}? If it is a helper, "
                "begin its name with an underscore"
            )


def _takes(function: Any, arguments: list[str]) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return isinstance(function, staticmethod | classmethod)
    return True
