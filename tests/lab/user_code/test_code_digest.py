"""A sweep makes a row's runs again when, and only when, the code that it uses has changed."""

import sys

import pytest

from limpet.errors import MismatchError
from limpet.lab import read_experiment, run, sweep

FILES = {
    "digest_helper": "def pull(outputs):\n    return 2 * outputs.square().mean()\n\nUNUSED = 1\n",
    "digest_mine": """
from digest_helper import pull
from limpet.lab import Benchmark, Method

class Mine(Method):
    def added_loss(self, experience, inputs, labels, outputs):
        return pull(outputs)  # a comment

class Halves(Benchmark):
    dataset = "digits"
    classes_per_task = 5
    protocol = {"tasks": 2, "steps": 1}
""",
}


@pytest.fixture
def experiment(tmp_path, monkeypatch):
    """Reads the experiment as a new process would, after an edit of its code."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        for name in FILES:
            sys.modules.pop(name, None)

    def read(old="", new=""):
        forget()
        for name, source in FILES.items():
            (tmp_path / f"{name}.py").write_text(source.replace(old, new))
        return read_experiment(
            {"benchmark": "digest_mine:Halves", "methods": "none,digest_mine:Mine"}
        )

    yield read
    forget()


@pytest.mark.parametrize(
    ("old", "new", "again"),
    [
        ("a comment", "another", []),
        ("UNUSED = 1", "UNUSED = 2", []),
        ("return pull", "return -pull", ["digest_mine:Mine"]),
        ("2 * outputs", "3 * outputs", ["digest_mine:Mine"]),
        ("(Method):", "(Method):\n    revision = 1", ["digest_mine:Mine"]),
        ("= 5", "= 5\n    shuffle_classes = True", ["none", "digest_mine:Mine"]),
    ],
)
def test_an_edit_retires_the_runs_that_it_bears_on(experiment, scripted, old, new, again):
    sweep(experiment(), "out")
    scripted.runs.clear()
    assert sweep(experiment(old, new), "out").missing == 0
    assert [settings.method for settings in scripted.runs] == again


def test_a_worker_with_other_code_refuses_the_run(experiment, tmp_path, monkeypatch):
    settings = experiment().entries[1].settings
    experiment("2 * outputs", "3 * outputs")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(MismatchError, match="restart them"):
        run(settings)
