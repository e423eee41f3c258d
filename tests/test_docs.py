"""The code in the README, the docs and the public docstrings runs."""

import ast
import doctest
import json
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import limpet
import limpet.extend
import limpet.lab
from tests.cli.conftest import command  # noqa: F401
from tests.helpers import batches, data, mlp, shake, value
from tests.pages import ROOT, run_page

TUTORIAL = ROOT / "docs/tutorial-fine-tuning.md"
PUBLIC = {name: module for module in (limpet.extend, limpet) for name in module.__all__}
# Every other page's `python` blocks run here, in order, as one script. `py` blocks never run.
RUN_OTHERWISE = {
    *("extending-the-lab", "own-data", "sweeps"),  # tests/lab
    *("other-libraries", "sharding"),
    *("lightning", "recipes", "trainers"),
    *("tutorial-fine-tuning", "tutorial-tasks"),
}
PAGES = [
    f"docs/{page.name}"
    for page in sorted(ROOT.glob("docs/*.md"))
    if "```python" in page.read_text("utf-8") and page.stem not in RUN_OTHERWISE
]


@pytest.fixture
def language(tmp_path, monkeypatch):
    """The names that the examples on trainers take as given."""
    from tests.integrations import tiny_language
    from tests.integrations.test_transformers import arguments

    monkeypatch.chdir(tmp_path)
    return {
        "model": tiny_language.model(r=2),
        "language_model": tiny_language.model(),
        "args": arguments(tmp_path, max_steps=2),
        "new": tiny_language.new_text(),
        "old": tiny_language.new_text(),
        "french": [f"{a} {b} h" for a in "abcd" for b in "defg"],
        "tokenizer": tiny_language.tokenizer(),
    }


def test_the_readmes_fine_tuning(language):
    assert 0 < run_page("README.md", language, slice(1))["trainer"].drift() <= 0.05


def test_the_page_on_trainers(language):
    assert (
        0 < run_page("docs/trainers.md", language)["trainer"].report().kinds["french"].drift <= 0.01
    )


def test_the_recipes(language):
    names = run_page("docs/recipes.md", language)
    assert names["trainer"].penalty.tasks == 2
    assert all("base_layer" in name for name in names["penalty"].importance())


def test_the_page_on_lightning(tmp_path, monkeypatch):
    from tests.integrations.test_lightning import Module, loader

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Module, "forward", lambda module, x: module.net(x))
    old, new = (loader(torch.randn(32, 4), torch.randint(3, (32,))) for _ in range(2))
    names = {"module": Module(mlp(dtype=torch.float32)), "old_loader": old, "new_loader": new}
    assert 0 < run_page("docs/lightning.md", names, slice(1))["callback"].drift() <= 0.05
    assert run_page("docs/lightning.md", names, slice(1, None))["callback"].penalty.tasks == 2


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


def run_the_tutorial(page, invoke):
    """Its Python and its commands in order. Every command must succeed."""
    names = {}
    for language, block in re.findall(r"```(python|sh)\n(.*?)```", page, re.DOTALL):
        if language == "python":
            exec(compile(block, "the tutorial", "exec"), names)
            continue
        for line in block.splitlines():
            status, _, err = invoke(*shlex.split(line)[1:])
            assert status == 0, err
    return names


def reported(folder):
    kinds = json.loads(Path(folder, "report.json").read_text("utf-8"))["kinds"]
    return {name: kind["drift"] for name, kind in kinds.items()}


def test_the_tutorial_on_fine_tuning_runs_on_a_tiny_model(tmp_path, monkeypatch, command):  # noqa: F811
    from tests.integrations import tiny_language

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LIMPET_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("limpet.cli.models._is_fast_in_bfloat16", lambda device: False)
    data = run_page(TUTORIAL, {}, slice(1))
    words = {word for pair in data["tickets"] + data["stock"] for word in " ".join(pair).split()}
    monkeypatch.setattr(tiny_language, "WORDS", [*tiny_language.WORDS, *sorted(words)])
    tiny_language.model(context=48, width=16).save_pretrained("base")
    tiny_language.tokenizer(chat=True).save_pretrained("base")
    page = TUTORIAL.read_text("utf-8").replace("HuggingFaceTB/SmolLM2-135M-Instruct", "base")
    page = page.replace("--steps 60", "--steps 6").replace(
        "40, learning_rate=1e-3", "8, learning_rate=0.02"
    )
    assert len(run_the_tutorial(page, command)["answers"]["week-2"]) == 3
    assert max(reported("repaired").values()) <= 0.05 < max(reported("page").values())
    assert 0 < reported("week-2")["tickets"] <= 0.05


def test_the_api_page_lists_every_public_name():
    """The integrations are read and not imported, for some need packages that are not installed."""
    public = {
        f"{m.__name__}.{name}" for m in (limpet, limpet.extend, limpet.lab) for name in m.__all__
    }
    for module in (
        "avalanche",
        "lightning",
        "peft",
        "sentence_transformers",
        "transformers",
        "trl",
    ):
        path = ROOT / "src/limpet/integrations" / module
        source = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text(
            "utf-8"
        )
        exported = re.search(r"__all__ = (\[.*?\])", source, re.DOTALL)
        defined = re.findall(r"^(?:class|def) ([^_]\w+)", source, re.MULTILINE)
        names = ast.literal_eval(exported[1]) if exported else defined
        public |= {f"limpet.integrations.{module}.{name}" for name in names}
    page = (ROOT / "docs/api.md").read_text("utf-8")
    assert public - set(re.findall(r"limpet[\w.]+", page)) == set()


def test_the_readme_and_the_site_lead_to_every_page():
    pages = {page.name for page in ROOT.glob("docs/*.md")}
    navigation = set(re.findall(r"[\w-]+\.md", (ROOT / "mkdocs.yml").read_text("utf-8")))
    assert navigation == pages | {"index.md"}
    assert set(re.findall(r"docs/([\w-]+\.md)", (ROOT / "README.md").read_text("utf-8"))) == pages


def test_one_version():
    assert f"\nversion: {limpet.__version__}\n" in (ROOT / "CITATION.cff").read_text("utf-8")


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
