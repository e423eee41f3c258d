"""Copy the pages, which are written to be read in a checkout, to build/docs for the site."""

import re
import shutil
from pathlib import Path

import griffe
from latex2mathml.converter import convert

ROOT = Path(__file__).parents[2]
DOCS, OUT = ROOT / "docs", ROOT / "build/docs"
LINK_OUT = re.compile(r"\]\(\.\./([^)#]+)")
FORMULA = re.compile(r"^```math\n(.*?)^```", re.DOTALL | re.MULTILINE)


def write(name: str, markdown: str) -> None:
    """Files that the page links to outside docs/ come along."""
    for path in LINK_OUT.findall(markdown):
        (OUT / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(ROOT / path, OUT / path)
    # Browsers draw MathML without a script.
    markdown = FORMULA.sub(lambda tex: f"<div>{convert(tex[1], display='block')}</div>", markdown)
    # In a table's code, GitHub needs a bar escaped, and the site would show the backslash.
    markdown = re.sub(r"`[^`\n]+`", lambda code: code[0].replace(r"\|", "|"), markdown)
    (OUT / name).write_text(LINK_OUT.sub(r"](\1", markdown), encoding="utf-8")


def main() -> None:
    shutil.rmtree(OUT, ignore_errors=True)
    shutil.copytree(DOCS, OUT, ignore=shutil.ignore_patterns("generate"))
    for page in DOCS.glob("*.md"):
        write(page.name, page.read_text(encoding="utf-8"))
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    write("index.md", re.sub(r"\]\((?![a-z]+:|#)", "](../", readme).replace("](../docs/", "]("))


class Examples(griffe.Extension):
    """griffe reads a doctest only under the plural heading."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")


if __name__ == "__main__":
    main()
