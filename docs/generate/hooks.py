"""What MkDocs needs to build a site from pages that are written to be read in a checkout."""

import re
from pathlib import Path

import griffe
from latex2mathml.converter import convert
from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]
LINK_OUT = re.compile(r"\]\(\.\./([^)#]+)")
FORMULA = re.compile(r"^```math\n(.*?)^```", re.DOTALL | re.MULTILINE)


def on_files(files, config):
    """The README is the home page, and the files that pages link to outside docs/ come along."""
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    home = re.sub(r"\]\((?![a-z]+:|#)", "](../", readme).replace("](../docs/", "](")
    files.append(File.generated(config, "index.md", content=home))
    pages = files.documentation_pages()
    for path in {path for page in pages for path in LINK_OUT.findall(page.content_string)}:
        if (ROOT / path).is_file():
            files.append(File.generated(config, path, abs_src_path=str(ROOT / path)))


def on_page_markdown(markdown, **_):
    """Formulas become MathML, which browsers draw without a script."""
    markdown = FORMULA.sub(lambda tex: f"<div>{convert(tex[1], display='block')}</div>", markdown)
    # In a table's code, GitHub needs a bar escaped, and MkDocs would show the backslash.
    markdown = re.sub(r"`[^`\n]+`", lambda code: code[0].replace(r"\|", "|"), markdown)
    return LINK_OUT.sub(r"](\1", markdown)


class Examples(griffe.Extension):
    """griffe reads a doctest only under the plural heading."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")
