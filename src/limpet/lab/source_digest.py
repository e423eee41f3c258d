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
        statements = ast.parse(Path(inspect.getsourcefile(module) or "").read_bytes()).body
    except (OSError, TypeError):
        return None
    needed = {name}
    while True:
        used = [statement for statement in statements if _names_bound(statement) & needed]
        read = {node.id for each in used for node in ast.walk(each) if isinstance(node, ast.Name)}
        if read <= needed:
            return hashlib.sha256("\n".join(map(ast.unparse, used)).encode()).hexdigest()
        needed |= read


def _names_bound(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {(each.asname or each.name).partition(".")[0] for each in statement.names}
    if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
        return {node.id for node in names if isinstance(node.ctx, ast.Store)}
    return set()
