"""A digest of a class's or function's code, which follows imports into the user's modules."""

import ast
import hashlib
import inspect
import sys
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

Wanted = tuple[str, str | None]
"""A module, and a name in it or None for all of it."""


@cache  # the file may change afterwards, but the code that runs does not
def code_digest(name: str, definition: Any) -> str:
    """Of `definition`, found as `module:name`, and the user's code that it uses, less comments."""
    module, _, attribute = name.partition(":")
    if _source(module) is None:
        texts = list(_compiled(definition, sys.modules[module], set()))
    else:
        texts = _written(module, attribute)
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()


def _written(first: str, name: str) -> list[str]:
    texts: list[str] = []
    wanted: list[Wanted] = [(first, name)]
    for module, attribute in wanted:  # which grows on the way
        path = _source(module)
        if path is None or not _is_users(module, path, first):
            continue
        body = ast.parse(path.read_bytes()).body
        used = body if attribute is None else statements_used(body, {attribute, "*"})
        texts += map(ast.unparse, used)
        package = module if path.name == "__init__.py" else module.rpartition(".")[0]
        for node in (node for statement in used for node in ast.walk(statement)):
            wanted += [each for each in _imported(node, package) if each not in wanted]
    return texts


def statements_used(body: list[ast.stmt], names: set[str]) -> list[ast.stmt]:
    """Those of a module that define the names, or anything that these read."""
    # A script's main block also holds its grids, which may change without changing the model.
    statements = [each for top in body for each in _unguarded(top)]
    needed = set(names)
    while True:
        used = [statement for statement in statements if _names_changed(statement) & needed]
        read = {node.id for each in used for node in ast.walk(each) if isinstance(node, ast.Name)}
        if read <= needed:
            return used
        needed |= read


def _unguarded(statement: ast.stmt) -> list[ast.stmt]:
    if isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'":
        return [*statement.body, *statement.orelse]
    return [statement]


def _names_changed(node: ast.AST) -> set[str]:
    """Those that it binds, assigns into or calls a method of, at any depth of `if` or `try`."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.Import | ast.ImportFrom):
        return {(each.asname or each.name).partition(".")[0] for each in node.names}
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        return _root(node.value.func) if isinstance(node.value.func, ast.Attribute) else set()
    if isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
        return set() if isinstance(node.ctx, ast.Load) else _root(node)
    return set().union(*map(_names_changed, ast.iter_child_nodes(node)))


def _root(node: ast.expr) -> set[str]:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return {node.id} if isinstance(node, ast.Name) else set()


def _imported(node: ast.AST, package: str) -> Iterator[Wanted]:
    if isinstance(node, ast.Import):
        yield from ((alias.name, None) for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and (package or not node.level):
        module = resolve_name("." * node.level + (node.module or ""), package)
        for alias in node.names:
            yield module, None if alias.name == "*" else alias.name
            yield f"{module}.{alias.name}", None  # the name may be that of a module


def _source(module: str) -> Path | None:
    try:
        loaded = sys.modules.get(module)
        file = getattr(loaded, "__file__", None) or getattr(find_spec(module), "origin", None)
    except (ImportError, ValueError, AttributeError):  # an optional import, or not a module
        return None
    return Path(file) if file and file.endswith(".py") and Path(file).is_file() else None


def _is_users(module: str, path: Path, first: str) -> bool:
    package = module.partition(".")[0]
    if package == first.partition(".")[0]:
        return True
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return not (is_installed or package == "limpet" or package in sys.stdlib_module_names)


def _compiled(value: Any, module: ModuleType, seen: set[int]) -> Iterator[str]:
    """Where a module has no file, as in a notebook: the bytecode, and the values that it names."""
    value = inspect.unwrap(value) if callable(value) else value  # also a classmethod's function
    value = getattr(value, "__func__", None) or getattr(value, "fget", value)
    parts: list[Any] = []
    if isinstance(value, bool | int | float | str | None):
        yield repr(value)
    elif isinstance(value, CodeType):
        yield f"{value.co_code.hex()} {value.co_names}"
        parts = [*value.co_consts, *map(vars(module).get, value.co_names)]
    elif isinstance(value, dict | list | tuple):
        parts = [*value, *value.values()] if isinstance(value, dict) else list(value)
    elif getattr(value, "__module__", None) == module.__name__:
        if inspect.isfunction(value):
            parts = [value.__code__, value.__defaults__, value.__kwdefaults__]
        elif inspect.isclass(value):
            members = {key: each for key, each in vars(value).items() if key != "__firstlineno__"}
            parts = [*members, *members.values(), *value.__bases__]
    if id(value) not in seen:
        seen.add(id(value))
        for part in parts:
            yield from _compiled(part, module, seen)
