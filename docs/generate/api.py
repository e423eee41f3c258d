"""Write docs/api.md from the docstrings. It reads the source, so it needs none of the extras."""

import ast
import re
import textwrap
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

import limpet
import limpet.lab

DOCS = Path(__file__).parents[1]
SOURCE = DOCS.parent / "src"
FIRST = [
    "Penalty",
    "importance",
    "DiagonalFisher",
    "KroneckerFisher",
    "HessianFree",
    "MemoryAware",
    "Identity",
    "Categorical",
    "Bernoulli",
    "Gaussian",
]
INTEGRATIONS = {
    "transformers": "PenaltyTrainer",
    "peft": "lora_adapters",
    "lightning": "PenaltyCallback",
    "avalanche": "PenaltyPlugin",
}
Definition = ast.ClassDef | ast.FunctionDef


def find(module: str, name: str) -> Definition:
    file = SOURCE.joinpath(*module.split(".")).with_suffix(".py")
    tree = ast.parse(file.read_text(encoding="utf-8"))
    return next(node for node in tree.body if isinstance(node, Definition) and node.name == name)


def exported(package: str, names: list[str]) -> dict[str, Definition]:
    homes = {name: getattr(import_module(package), name).__module__ for name in names}
    return {f"{package}.{name}": find(home, name) for name, home in homes.items()}


def arguments(node: Definition) -> list[str]:
    """Without annotations. A data class takes its fields."""
    if isinstance(node, ast.ClassDef):
        for member in node.body:
            if isinstance(member, ast.FunctionDef) and member.name == "__init__":
                return arguments(member)
        fields = [member for member in node.body if isinstance(member, ast.AnnAssign)]
        named = [_field(field) for field in fields if "ClassVar" not in ast.unparse(field)]
        keywords_only = any("kw_only=True" in ast.unparse(each) for each in node.decorator_list)
        return ["*", *named] if keywords_only else named
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    listed = ast.unparse(node.args).replace("_EXACT", "DiagonalFisher()").split(", ")
    return [each for each in listed if each not in ("self", "")]


def _field(field: ast.AnnAssign) -> str:
    name = ast.unparse(field.target)
    if name == "_":
        return "*"
    is_plain = isinstance(field.value, ast.Constant | ast.UnaryOp)
    return f"{name}={ast.unparse(field.value)}" if is_plain else name


def markdown(docstring: str) -> Iterator[str]:
    for paragraph in docstring.split("\n\n"):
        heading, _, body = paragraph.partition("\n")
        if heading == "Args:":
            items = re.split(r"\n(?=\S)", textwrap.dedent(body))
            lines = (" ".join(item.split()) for item in items)
            yield "Arguments:"
            yield "\n".join(re.sub(r"^(\w+):", r"- `\1`:", line) for line in lines)
        elif heading == "Example:":
            yield f"```pycon\n{textwrap.dedent(body)}\n```"
        else:
            yield paragraph


def section(name: str, node: Definition, level: int) -> Iterator[str]:
    yield f"{'#' * level} `{name}`"
    if "property" not in map(ast.unparse, node.decorator_list):
        call = f"{name}({', '.join(arguments(node))})"
        yield f"```text\n{textwrap.fill(call, 100, subsequent_indent='    ')}\n```"
    yield from markdown(ast.get_docstring(node))
    for member in node.body if isinstance(node, ast.ClassDef) else ():
        if isinstance(member, ast.FunctionDef) and ast.get_docstring(member):
            if member.name == "__call__":
                yield from section(node.name.lower(), member, level + 1)
            elif not member.name.startswith("_"):
                yield from section(f"{node.name}.{member.name}", member, level + 1)


def page() -> str:
    integrations = {f"limpet.integrations.{module}": name for module, name in INTEGRATIONS.items()}
    lab = [name for name in limpet.lab.__all__ if name != "Settings"]
    parts = {
        "The library": exported("limpet", list(dict.fromkeys([*FIRST, *limpet.__all__]))),
        "Integrations": {f"{home}.{name}": find(home, name) for home, name in integrations.items()},
        "The lab": exported("limpet.lab", lab),
    }
    paragraphs = ["<!-- Written by `make docs` from the docstrings. -->\n# API reference"]
    for title, definitions in parts.items():
        paragraphs.append(f"## {title}")
        for name, node in definitions.items():
            paragraphs += section(name, node, 3)
    paragraphs += ["### `limpet.lab.Settings`", "Its fields are [the settings](lab.md#settings)."]
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    (DOCS / "api.md").write_text(page(), encoding="utf-8")
