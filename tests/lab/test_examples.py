"""The Fashion-MNIST example, and the code in the pages on sweeps and own data."""

import doctest
import re
import runpy
import shutil
import sys
import tomllib
from pathlib import Path

import pytest

from limpet.lab import Experiment, Results, read_experiment, sweep

ROOT = Path(__file__).parents[2]
FASHION = Path("/usr/share/datasets/fashion-mnist")


@pytest.fixture
def example(tmp_path, monkeypatch):
    """Copies the example into the current folder, with data from a folder of IDX files."""

    def prepare(idx_folder):
        ignored = shutil.ignore_patterns("*.npz", "out")
        folder = shutil.copytree(ROOT / "examples/fashion-mnist", tmp_path / "it", ignore=ignored)
        monkeypatch.chdir(folder)
        monkeypatch.syspath_prepend(folder)
        monkeypatch.delitem(sys.modules, "fashion_models", raising=False)
        monkeypatch.setattr(sys, "argv", ["make_npz.py", str(idx_folder)])
        runpy.run_path("make_npz.py")

    return prepare


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(f"```{language}\n(.*?)```", text, re.S)


@pytest.mark.skipif(not FASHION.is_dir(), reason="dataset-fashion-mnist is not installed")
def test_the_experiment_learns_fashion_mnist(example):
    example(FASHION)
    short = {"tasks": 2, "steps": 40, "seeds": 1, "strengths": 100, "max_examples": 100}
    results = sweep(read_experiment("experiment.toml", methods="kronecker-merged", **short), "out")
    assert results["kronecker-merged"].accuracy.mean > 75


def test_the_script_runs_on_files_of_the_same_format(example, mnist_dir, capsys):
    example(mnist_dir)
    runpy.run_path("from_python.py")
    assert re.fullmatch(r"none: [\d.]+%\newc-exact: [\d.]+%\n", capsys.readouterr().out)


@pytest.mark.parametrize("page", ["sweeps.md", "own-data.md"])
def test_the_code_in_the_docs_runs(example, mnist_dir, scripted, page):
    example(mnist_dir)
    for block in blocks(page, "toml"):
        assert read_experiment({"methods": "none", **tomllib.loads(block)}).run_count > 0
    names = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        exec(block, names)
    assert names["results"].missing == 0


@pytest.mark.parametrize("public", [Experiment, Results])
def test_a_docstring(public, scripted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(public.__doc__, {}, public.__name__, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert (failed, attempted > 0) == (0, True)
