import json
import sys

import pytest
from torch import nn

from limpet.lab import OwnData, resolve, run, sweep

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
    chatty = NETWORK + "print('Kept out of the record.')"
    options = f"--tasks 2 --steps 2 --json --set model={write_module(chatty)}:build".split()
    first, again = (json.loads(command("run", "permuted-digits", *options)[1]) for _ in range(2))
    assert first["accuracy"] == again["accuracy"]
    assert (first["strength_source"], first["state_bytes"] < 10_000) == ("guess", True)


def test_a_model_is_keyed_by_the_code_that_it_uses(data, write_module):
    def code(source):
        return resolve(data, "none", model=f"{write_module(source)}:build").model_code

    assert code(NETWORK) == code(NETWORK.replace("return 1", "return 2") + "# A comment.\n")
    assert code(NETWORK) != code(NETWORK.replace("WIDTH = 8", "WIDTH = 9"))
    assert code(NETWORK) != code(NETWORK.replace("0.1", "0.2"))


@pytest.mark.parametrize(
    "edit",
    [
        "WIDTH['first'] = {}",
        "WIDTH.first = {}",
        "WIDTH.update(first={})",
        "if True: WIDTH = {}",
        "try: WIDTH = {}\nfinally: pass",
        "if __name__ == '__main__': WIDTH = {}",
    ],
)
def test_every_kind_of_assignment_changes_the_key(data, write_module, edit):
    source = NETWORK.replace("WIDTH = 8", "class Bag(dict): ...\nWIDTH = Bag()")
    first, second = (write_module(source + edit.format(width)) for width in (3, 4))
    keys = {resolve(data, "none", model=f"{each}:build").model_code for each in (first, second)}
    assert len(keys) == 2


def test_a_scripts_grid_does_not_change_the_key(data, write_module):
    script = NETWORK + "if __name__ == '__main__':\n    print(build, {})"
    first, second = (write_module(script.format(seeds)) for seeds in (3, 4))
    keys = {resolve(data, "none", model=f"{each}:build").model_code for each in (first, second)}
    assert len(keys) == 1


def test_another_experiments_module_of_the_same_name_is_refused(tmp_path, monkeypatch):
    experiment = "benchmark='permuted-digits'\nmethods='none'\nsteps=1\nmodel='namesake:build'"
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "namesake.py").write_text(NETWORK)
        (tmp_path / name / "e.toml").write_text(experiment)
    assert not sweep(tmp_path / "a/e.toml", tmp_path / "a/out").missing
    with pytest.raises(ValueError, match="already imported"):
        sweep(tmp_path / "b/e.toml", tmp_path / "b/out")
    del sys.modules["namesake"]


@pytest.mark.parametrize("method", ["ewc-exact", "hf-eigenvector"])
def test_a_model_may_change_its_input_in_place(data, write_module, method):
    source = (
        "from torch import nn\n"
        "class Net(nn.Linear):\n"
        "    def forward(self, x): return super().forward(x.{}(3).flatten(1))\n"
        "def build(outputs): return Net(6, outputs)"
    )
    copying, in_place = (
        run(resolve(data, method, model=f"{module}:build", steps=20, rate=0.05), data=data)
        for module in (write_module(source.format(each)) for each in ("add", "add_"))
    )
    assert in_place["accuracy"] == copying["accuracy"]


@pytest.mark.parametrize(
    ("shared", "is_refused"),
    [
        ("nn.Linear(6, 6)", True),
        ("nn.BatchNorm1d(6, affine=False)", True),
        ("nn.Linear(6, 6).requires_grad_(False)", False),
    ],
)
def test_nothing_learned_reaches_the_next_run(data, write_module, shared, is_refused):
    module = write_module(
        f"from torch import nn\nSHARED = {shared}\n"
        "def build(outputs): return nn.Sequential(nn.Flatten(), SHARED, nn.Linear(6, outputs))"
    )
    settings = resolve(data, "none", model=f"{module}:build", steps=3)
    first = run(settings, data=data)
    if is_refused:
        with pytest.raises(ValueError, match="an earlier run has trained"):
            run(settings, data=data)
    else:
        assert run(settings, data=data)["accuracy"] == first["accuracy"]


def test_batch_norm_never_gets_one_example_alone(blobs, write_module, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    x, y = blobs
    arrays = {"x_train": x[:-1], "y_train": y[:-1], "x_test": x[:-1], "y_test": y[:-1]}
    data = OwnData(arrays, permute=True)
    module = write_module(NETWORK.replace("nn.Dropout(0.1)", "nn.BatchNorm1d(WIDTH)"))
    settings = resolve(data, "none", model=f"{module}:build", tasks=1, batch_size=len(y) - 2)
    assert run(settings, data=data)["status"] == "finished"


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
        (NETWORK.replace("(*layers(outputs))", "(nn.Flatten(), nn.ZeroPad1d(-1))"), "no trainable"),
        (
            "from torch import nn\nclass build(nn.Linear):\n"
            "    def __init__(self): super().__init__(6, 4)\n"
            "    def forward(self, x): return (x,) if self.training else x.flatten(1)[:, :4]",
            "In training mode, .* returned tuple",
        ),
    ],
)
def test_a_model_that_does_not_fit_is_named(data, write_module, source, message):
    with pytest.raises(ValueError, match=message):
        run(resolve(data, "none", model=f"{write_module(source)}:build"), data=data)


@pytest.mark.parametrize("name", ["models.py:build", "models.build", lambda: None])
def test_a_model_needs_a_name_that_another_process_can_find(name):
    with pytest.raises(ValueError, match="top level of a module"):
        resolve("permuted-digits", "none", model=name)


def test_a_sweep_tells_of_its_runs_warnings(data, write_module, tmp_path):
    module = write_module(NETWORK.replace("*layers(outputs)", "*layers(outputs), nn.Softmax(1)"))
    experiment = {"data": data, "methods": "ewc-exact", "model": f"{module}:build", "steps": 1}
    results = sweep(experiment | {"train_classes": "all"}, tmp_path / "out")
    assert "1 run gave a warning, which the report quotes" in results["ewc-exact"].remarks
