"""The example and the page that add to the lab from outside."""

import re
import shlex
import shutil
import sys

import pytest
import torch

import limpet
from limpet.extend import check_estimator
from limpet.lab import read_experiment, read_results, resolve, run, sweep
from tests.lab.test_examples import ROOT, blocks

EXAMPLE = ROOT / "examples/extending"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)


@pytest.fixture
def example(folder):
    shutil.copytree(EXAMPLE, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("out"))


def test_the_examples_methods_keep_more_than_none(example):
    short = {"tasks": 2, "epochs": 3, "hidden": 16, "rate": 0.03, "seeds": 1, "strengths": 3}
    none, *others = sweep(read_experiment("experiment.toml", **short), "out").methods
    assert [row.name for row in others] == ["ewc-exact", "Unit-wise EWC", "Dark replay"]
    for row in others[1:]:
        assert row.accuracy.mean > none.accuracy.mean + 5, row.name
    weights, blocks = 16 * 65 + 10 * 17, 16 * (64**2 + 1) + 10 * (16**2 + 1)
    held = [row.final.estimate("state_bytes").mean / 4 for row in others[1:]]
    assert held == [weights + blocks, 30 * (64 + 10)]


def test_the_examples_estimator_is_sound_and_has_the_fishers_diagonal(example):
    from unit_fisher import UnitFisher

    check_estimator(UnitFisher())
    coin = torch.nn.Linear(2, 2)
    for parameter in coin.parameters():
        parameter.data.zero_()
    fisher = limpet.importance(coin, [(torch.tensor([[2.0, 4.0]]),)], UnitFisher())
    assert fisher["weight"].tolist() == [[1, 4], [1, 4]]


def test_the_example_likelihood_gives_its_closed_form(example):
    from waiting_times import Exponential

    waits = [(torch.full((5, 1), 3.0), torch.rand(5, 1))]
    assert limpet.importance(torch.nn.Linear(1, 1), waits, likelihood=Exponential())["weight"] == 9


def test_the_example_imports_nothing_private():
    sources = "".join(path.read_text(encoding="utf-8") for path in EXAMPLE.glob("*.py"))
    assert set(re.findall(r"\blimpet[\w.]*", sources)) == {"limpet.extend", "limpet.lab"}


def test_the_page_runs(folder, command):
    page = "extending-the-lab.md"
    for block in [*blocks(page, "python"), *blocks(page, "toml")]:
        (folder / re.match(r"# (\S+)\n", block)[1]).write_text(block, encoding="utf-8")
    for line in "".join(blocks(page, "sh")).splitlines():
        status, _, err = command(*shlex.split(line)[1:])
        assert status == 0, err
    assert [row.accuracy.mean > 50 for row in read_results("mine").methods] == [True] * 4
    classes = sys.modules["drifting"].DriftingClouds, sys.modules["blend"].Blend
    assert run(resolve(*classes, strength=0.1))["status"] == "finished"
