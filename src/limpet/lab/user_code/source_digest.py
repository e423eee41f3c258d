"""A digest of a function's code, so that runs of an edited model are not taken for done."""

import ast
import hashlib
import inspect
from pathlib import Path
from types import ModuleType


def source_digest(module: ModuleType, name: str) -> str | None:
    """Covers the definition and all that it uses from its own module; comments don't count.

    None where the module has no source file, as in a notebook.
    """
    try:
        body = ast.parse(Path(inspect.getsourcefile(module) or "").read_bytes()).body
    except (OSError, TypeError):
        return None
    used = statements_used(body, {name})
    return hashlib.sha256("\n".join(map(ast.unparse, used)).encode()).hexdigest()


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
