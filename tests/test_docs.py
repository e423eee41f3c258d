"""The code in the README, the docs and the public docstrings runs."""

import doctest
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import limpet
from tests.helpers import batches, data, mlp, shake, value

ROOT = Path(__file__).parent.parent


def run_page(page, names):
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL
    )
    assert blocks
    for block in blocks:
        exec(compile(block, page, "exec"), names)
    return names


def test_the_readmes_loop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = mlp()
    names = {
        "model": model,
        "optimizer": torch.optim.Adam(model.parameters()),
        "tasks": [batches(4, *data()) for _ in range(2)],
        "F": torch.nn.functional,
    }
    penalty = run_page("README.md", names)["penalty"]
    shake(model)
    assert penalty.tasks == 2
    assert value(penalty) > 0


@pytest.mark.parametrize("page", ["docs/recipes.md", "docs/lab.md"])
def test_a_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page, {})


@pytest.mark.parametrize("name", sorted(set(limpet.__all__) - {"Estimator"}))
def test_a_docstring(name):
    names = {"limpet": limpet, "torch": torch}
    example = doctest.DocTestParser().get_doctest(
        getattr(limpet, name).__doc__, names, name, None, 0
    )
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
