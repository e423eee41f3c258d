"""A user's model factory, named as `module:function`."""

import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, NamedTuple

from limpet.lab.source_digest import source_digest

ARGUMENTS = ("input_shape", "outputs", "hidden")


class Factory(NamedTuple):
    build: Callable[..., Any]
    arguments: list[str]
    """Those of `ARGUMENTS` that it takes."""
    digest: str | None


# As each was first seen: its file may change afterwards, but the code that runs does not.
_SEEN: dict[Callable[..., Any], Factory] = {}


@contextmanager
def importing_from(folder: Path | None) -> Iterator[None]:
    """Let a factory's module be found in the folder, ahead of the installed ones."""
    entries = [] if folder is None else [str(folder)]
    sys.path[:0] = entries
    importlib.invalidate_caches()
    try:
        yield
    finally:
        for entry in entries:
            sys.path.remove(entry)


def find_factory(name: str) -> Factory:
    module_name, _, function_name = name.partition(":")
    try:
        module = importlib.import_module(module_name)
    except Exception as error:  # importing runs the user's code, which may raise anything
        raise ValueError(
            f"The model {name!r} can't be imported ({type(error).__name__}: {error}). Its module "
            "must import cleanly, and lie beside the experiment file or on Python's path."
        ) from error
    _require_nearest(module_name)
    build = getattr(module, function_name, None)
    if not callable(build):
        raise ValueError(
            f"The module {module_name!r} has no function {function_name!r}. Check the model's name."
        )
    if build not in _SEEN:
        _SEEN[build] = Factory(build, _arguments(build, name), source_digest(module, function_name))
    return _SEEN[build]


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
        raise ValueError(
            f"The module {module_name!r} is wanted from {spec.origin}, but is already imported "
            f"from {loaded}. Rename one of them, or start a new Python process."
        )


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
