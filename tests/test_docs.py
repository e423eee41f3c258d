"""The code in the README, the docs and the public docstrings runs."""

import doctest
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import limpet
import limpet.extend
from tests.helpers import batches, data, mlp, shake, value

ROOT = Path(__file__).parent.parent
PUBLIC = {name: module for module in (limpet.extend, limpet) for name in module.__all__}
# Every other page's `python` blocks run here, in order, as one script. `py` blocks never run.
RUN_OTHERWISE = {
    *("extending-the-lab", "own-data", "sweeps"),  # tests/lab
    *("other-libraries", "sharding", "unusual-models"),
    *("tutorial-fine-tuning", "tutorial-tasks"),
}
PAGES = [
    f"docs/{page.name}"
    for page in sorted(ROOT.glob("docs/*.md"))
    if "```python" in page.read_text("utf-8") and page.stem not in RUN_OTHERWISE
]


def run_page(page, names, which=slice(None)):
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL
    )
    assert blocks
    for block in blocks[which]:
        exec(compile(block, page, "exec"), names)
    return names


def test_the_readmes_fine_tuning(tmp_path):
    from tests.integrations import tiny_language
    from tests.integrations.test_transformers import arguments

    names = {
        "model": tiny_language.model(r=2),
        "args": arguments(tmp_path, max_steps=2),
        "new": tiny_language.new_text(),
        "tokenizer": tiny_language.tokenizer(),
    }
    assert 0 < run_page("README.md", names, slice(1))["trainer"].drift() <= 0.05


def test_the_readmes_loop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = mlp()
    names = {
        "model": model,
        "optimizer": torch.optim.Adam(model.parameters()),
        "tasks": [batches(4, *data()) for _ in range(2)],
        "F": torch.nn.functional,
    }
    penalty = run_page("README.md", names, slice(1, None))["penalty"]
    shake(model)
    assert penalty.tasks == 2
    assert value(penalty) > 0


@pytest.mark.parametrize("page", PAGES)
def test_a_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page, {})


def test_the_tutorial_on_tasks_ends_in_its_picture(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = run_page("docs/tutorial-tasks.md", {})["runs"]
    plain, diagonal, kronecker = (history[-1].mean() for history in runs.values())
    assert plain + 15 < diagonal < kronecker
    assert (tmp_path / "tutorial-tasks.svg").exists()


def test_the_tutorial_on_fine_tuning_runs_on_a_tiny_model(tmp_path, monkeypatch):
    import transformers

    from tests.integrations import tiny_language

    monkeypatch.chdir(tmp_path)
    for auto, made in [
        (transformers.AutoTokenizer, tiny_language.tokenizer),
        (transformers.AutoModelForCausalLM, lambda: tiny_language.model(context=64)),
    ]:
        monkeypatch.setattr(auto, "from_pretrained", lambda name, made=made: made())
    page = (ROOT / "docs/tutorial-fine-tuning.md").read_text(encoding="utf-8")
    (tmp_path / "short.md").write_text(page.replace('distilgpt2", 60', '", 4'), encoding="utf-8")
    names = run_page(tmp_path / "short.md", {})
    assert 0 < names["trainer"].drift() <= 0.05
    assert (tmp_path / "tutorial-fine-tuning.svg").exists()


@pytest.mark.parametrize("name", ["results"])
def test_a_generated_page_is_up_to_date(name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs/generate")
    page = runpy.run_path(ROOT / f"docs/generate/{name}.py")["page"]()
    assert page == (ROOT / f"docs/{name}.md").read_text(encoding="utf-8"), "Run `make docs`."


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_has_an_example_that_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    member = getattr(PUBLIC[name], name)
    names = {"limpet": limpet, "torch": torch, name: member}
    example = doctest.DocTestParser().get_doctest(member.__doc__, names, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert (failed, attempted > 0) == (0, True)


def test_importing_is_lazy_and_the_library_needs_no_lab_package():
    script = """
import sys, limpet
assert "torch" not in sys.modules
for name in limpet.__all__:
    getattr(limpet, name)
others = {"limpet.lab", "matplotlib", "rich", "sklearn"}
others |= {"transformers", "accelerate", "peft", "lightning", "avalanche"}
print(sorted(others & set(sys.modules)))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "[]\n", result.stderr
