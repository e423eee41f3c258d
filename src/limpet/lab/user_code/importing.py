"""Importing a user's module."""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from limpet.errors import BadValueError

_FOLDERS: list[str] = []


def users_folder() -> Path:
    """Where a relative path starts: beside the experiment file, or else in the current folder."""
    return Path(_FOLDERS[-1]) if _FOLDERS else Path.cwd()


@contextmanager
def importing_from(folder: Path | None) -> Iterator[None]:
    """Let a user's module be found in the folder, ahead of the installed ones."""
    entries = [] if folder is None else [str(folder)]
    sys.path[:0] = entries
    _FOLDERS.extend(entries)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        for entry in entries:
            sys.path.remove(entry)
            _FOLDERS.remove(entry)


@contextmanager
def user_errors(failure: str, remedy: str = "") -> Iterator[None]:
    """Report whatever the user's code raises as a `BadValueError`."""
    try:
        yield
    except Exception as error:
        cause = error if isinstance(error, BadValueError) else f"{type(error).__name__}: {error}"
        raise BadValueError(f"{failure} ({cause}). {remedy}".rstrip()) from error


def find_function(name: str, what: str) -> Callable[..., Any]:
    module, attribute = import_module_of(name, what), name.partition(":")[2]
    function: Callable[..., Any] | None = getattr(module, attribute, None)
    if not callable(function):
        raise BadValueError(
            f"The module {module.__name__!r} has no function {attribute!r}. "
            f"Check the {what}'s name."
        )
    return function


def import_module_of(name: str, what: str) -> ModuleType:
    """The module of `module:name`. `what` is the kind of thing named, such as a model."""
    module_name = name.partition(":")[0]
    remedy = "Its module must import cleanly, and lie beside the experiment or on Python's path."
    with user_errors(f"The {what} {name!r} can't be imported", remedy):
        module = importlib.import_module(module_name)
    _require_nearest(module_name)
    return module


def _require_nearest(module_name: str) -> None:
    """Python keeps one module of a name, even if it was found beside another experiment."""
    parent, _, _ = module_name.rpartition(".")
    if parent in sys.modules:
        _require_nearest(parent)
    spec = PathFinder.find_spec(module_name, getattr(sys.modules.get(parent), "__path__", None))
    loaded = getattr(sys.modules[module_name], "__file__", None)
    if module_name == "__main__" or not (spec and spec.origin and loaded):
        return
    if Path(spec.origin).resolve() != Path(loaded).resolve():
        raise BadValueError(
            f"The module {module_name!r} is wanted from {spec.origin}, but is already imported "
            f"from {loaded}. Rename one of them, or start a new Python process."
        )
