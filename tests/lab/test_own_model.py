import json
import sys

import pytest
from torch import nn

from limpet.lab import OwnData, resolve, run

NETWORK = """
from torch import nn

WIDTH = 8

def unrelated():
    return 1

def layers(outputs):
    return nn.Flatten(), nn.LazyLinear(WIDTH), nn.Dropout(0.1), nn.Linear(WIDTH, outputs)

def build(outputs):
    return nn.Sequential(*layers(outputs))
"""


@pytest.fixture
def data(blobs, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    return OwnData({"x": blobs[0], "y": blobs[1]}, classes_per_task=2)


def test_a_function_is_asked_for_what_it_names(data, monkeypatch):
    asked = []

    def build(hidden, input_shape, outputs, bias=True):
        asked.append((hidden, input_shape, outputs))
        return nn.Sequential(nn.Conv1d(2, 1, 1), nn.Flatten(), nn.Linear(3, outputs))

    build.__module__, build.__qualname__ = "__main__", "build"
    monkeypatch.setattr(sys.modules["__main__"], "build", build, raising=False)
    record = run(resolve(data, "ewc-exact", model=build, steps=2, hidden=7), data=data)
    assert asked == [((7,), (2, 3), 4)]
    assert (record["settings"]["model"], record["status"]) == ("__main__:build", "finished")


def test_the_command_line_finds_a_model_in_the_current_folder(
    command, write_module, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    options = f"--tasks 2 --steps 2 --json --set model={write_module(NETWORK)}:build".split()
    first, again = (json.loads(command("run", "permuted-digits", *options)[1]) for _ in range(2))
    assert first["accuracy"] == again["accuracy"]
    assert (first["strength_source"], first["state_bytes"] < 10_000) == ("guess", True)


def test_a_model_is_keyed_by_the_code_that_it_uses(data, write_module):
    def code(source):
        return resolve(data, "none", model=f"{write_module(source)}:build").model_code

    assert code(NETWORK) == code(NETWORK.replace("return 1", "return 2") + "# A comment.\n")
    assert code(NETWORK) != code(NETWORK.replace("WIDTH = 8", "WIDTH = 9"))
    assert code(NETWORK) != code(NETWORK.replace("0.1", "0.2"))


def test_a_worker_with_other_code_refuses_the_run(data, write_module, tmp_path):
    module = write_module(NETWORK)
    settings = resolve(data, "none", model=f"{module}:build", steps=1)
    (tmp_path / f"{module}.py").write_text(NETWORK.replace("WIDTH = 8", "WIDTH = 80"))
    assert run(settings, data=data)["status"] == "finished"  # the loaded code has not changed
    del sys.modules[module]
    with pytest.raises(ValueError, match="differs from the code"):
        run(settings, data=data)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def build(:", "can't be imported .SyntaxError"),
        ("def built(): ...", "no function 'build'"),
        ("def build(classes): ...", "'classes'.* may ask for input_shape, outputs, hidden"),
        ("def build(): ...", "returned NoneType"),
        ("from torch import nn\ndef build(): return nn.Linear(5, 4)", r"of shape \(2, 3\)"),
        ("from torch import nn\ndef build(): return nn.Linear(3, 4)", r"returned \(2, 2, 4\)"),
    ],
)
def test_a_model_that_does_not_fit_is_named(data, write_module, source, message):
    with pytest.raises(ValueError, match=message):
        run(resolve(data, "none", model=f"{write_module(source)}:build"), data=data)


@pytest.mark.parametrize("name", ["models.py:build", "models.build", lambda: None])
def test_a_model_needs_a_name_that_another_process_can_find(name):
    with pytest.raises(ValueError, match="top level of a module"):
        resolve("permuted-digits", "none", model=name)
