"""Saved penalties give the same value, and bad files are refused by name."""

import json
import random
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from limpet import DiagonalFisher, KroneckerFisher, Penalty
from limpet.support import headers
from tests.helpers import ESTIMATORS, consolidate, data, mlp, shake, value


def two_tasks(estimator=ESTIMATORS["kronecker"], **options):
    model = nn.Sequential(*mlp(), nn.LayerNorm(3)).double()
    penalty = Penalty(model, estimator, strength=1.0, **options)
    for _ in range(2):
        consolidate(penalty, model, *data())
        shake(model)
    return model, penalty


@pytest.fixture
def path(tmp_path):
    return tmp_path / "pénalty 1.safetensors"


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize("through", ["file", "state_dict"])
def test_a_loaded_penalty_goes_on_as_the_saved_one(name, through, path):
    options = {"decay": 0.5, "anchors": "latest" if name == "merged" else "each"}
    model, saved = two_tasks(ESTIMATORS[name], **options)
    loaded = Penalty(model, ESTIMATORS[name], strength=2.0, **options)
    if through == "file":
        saved.save(str(path))
        loaded.load(path)
    else:
        torch.save(saved.state_dict(), path.with_suffix(".pt"))
        loaded.load_state_dict(torch.load(path.with_suffix(".pt"), weights_only=True))
    assert value(loaded) == 2 * value(saved) > 0
    loaded.strength = 1.0
    assert loaded.describe() == saved.describe()
    batch = data()
    for penalty in (saved, loaded):
        consolidate(penalty, model, *batch)
    shake(model)
    assert value(loaded) == value(saved)


def test_an_empty_penalty_can_be_saved(path):
    model, penalty = two_tasks()
    Penalty(model, KroneckerFisher(), strength=1.0).save(path)
    penalty.load(path)
    assert (penalty.tasks, value(penalty)) == (0, 0)


def test_a_state_dict_is_a_copy():
    _, penalty = two_tasks()
    before, state = value(penalty), penalty.state_dict()
    penalty.load_state_dict(state)
    for tensor in (*state.values(), *penalty.state_dict().values(), *penalty.importance().values()):
        if isinstance(tensor, torch.Tensor):
            tensor.zero_()
    assert value(penalty) == before


@pytest.mark.parametrize(
    ("estimator", "options", "cause"),
    [
        (DiagonalFisher(), {}, "estimator='KroneckerFisher'"),
        (KroneckerFisher("sample"), {}, "kind='exact'"),
        (KroneckerFisher(merge=True), {}, "merge=False"),
        (KroneckerFisher(), {"anchors": "each"}, "anchors='latest'"),
        (KroneckerFisher(), {"decay": 0.5}, "decay=1.0"),
        (KroneckerFisher(), {"calibrate": True}, "calibrate=False"),
        (KroneckerFisher(), {"parameters": ["0.weight"]}, "`parameters` leave out"),
    ],
)
def test_settings_that_change_the_meaning_are_refused(estimator, options, cause, path):
    model, saved = two_tasks()
    saved.save(path)
    with pytest.raises(ValueError, match=cause):
        Penalty(model, estimator, strength=1.0, **options).load(path)


def test_the_size_of_a_subset_may_differ(path):
    model, saved = two_tasks()
    saved.save(path)
    loaded = Penalty(model, KroneckerFisher(max_examples=3), strength=1.0)
    loaded.load(path)
    assert value(loaded) == value(saved)


@pytest.mark.parametrize(
    "build", [lambda: nn.ModuleDict({"body": nn.Linear(4, 5)}), lambda: mlp(4, 2, 3)]
)
def test_a_renamed_or_shrunken_layer_is_named(build, path):
    two_tasks()[1].save(path)
    model = build()
    with pytest.raises(ValueError, match=r"'0\.weight'"):
        Penalty(model, KroneckerFisher(), strength=1.0).load(path)


def edited(edit):
    def write(penalty, path):
        state = penalty.state_dict()
        header = json.loads(state.pop("limpet"))
        edit(header, state)
        save_file(state, path, metadata={"limpet": json.dumps(header)})

    return write


def key_of(header, name, part):
    (index,) = (n for n, held in enumerate(header["held"]) if name in held["anchors"])
    return f"held/{index}/{part}"


def changed(name, part, change):
    return edited(lambda header, tensors: change(tensors[key_of(header, name, part)]))


def indefinite(factor):
    factor[0, 0, 1] = factor[0, 1, 0] = 99


DAMAGE = {
    "cut off": lambda _, path: path.write_bytes(path.read_bytes()[:-9]),
    "no safetensors file": lambda penalty, path: torch.save(penalty.state_dict(), path),
    "not a limpet penalty": lambda _, path: save_file({"weight": torch.ones(1)}, path),
    "newer": edited(lambda header, _: header.update(format=3)),
    "incomplete": edited(lambda header, _: header.pop("held")),
    "unexpected tensors": edited(lambda header, _: header["held"].pop()),
    "missing": edited(lambda h, tensors: tensors.pop(key_of(h, "3.bias", "anchor/3.bias/values"))),
    "NaN": changed("2.weight", "anchor/2.weight/values", lambda t: t.fill_(torch.nan)),
    r"'3\.bias' is negative": changed("3.bias", "term/0/curvature", torch.neg_),
    r"'0\.weight' is negative": changed("0.weight", "term/1/input_sum", indefinite),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_file_is_refused_by_name_and_changes_nothing(cause, path):
    _, penalty = two_tasks()
    before = value(penalty)
    penalty.save(path)
    DAMAGE[cause](penalty, path)
    with pytest.raises(ValueError, match=f"{path.name}.*{cause}"):
        penalty.load(path)
    assert value(penalty) == before


def test_a_fuzzed_header_gives_a_clear_error_or_the_right_value():
    _, penalty = two_tasks()
    right, state = value(penalty), penalty.state_dict()
    junk = [None, -1, 0, 10**15, 1.5, "x", [], {}, [[]], [10**15], True]
    generator = random.Random(0)
    refused = 0
    for _ in range(400):
        node = header = json.loads(state["limpet"])
        while True:
            key = generator.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not (node[key] and isinstance(node[key], dict | list)) or generator.random() < 0.2:
                break
            node = node[key]
        node[key] = generator.choice(junk)
        try:
            penalty.load_state_dict(state | {"limpet": json.dumps(header)})
        except ValueError:
            refused += 1
        assert value(penalty) == right
    assert refused > 100


def test_a_failed_save_leaves_the_old_file_whole(path, monkeypatch):
    _, penalty = two_tasks()
    penalty.save(path)
    old = path.read_bytes()

    def fill_the_disk(tensors, partial, metadata):
        partial.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(headers, "save_file", fill_the_disk)
    with pytest.raises(OSError, match=r"could not be saved.*No space left"):
        penalty.save(path)
    assert [(file, file.read_bytes()) for file in path.parent.iterdir()] == [(path, old)]


KILLED_WHILE_WRITING = """
import resource, signal, sys, torch, limpet
penalty = limpet.Penalty(torch.nn.Linear(100, 100), limpet.Identity(), strength=1.0)
penalty.consolidate([])
# The system ends the process at the 20,000th byte, with no chance to tidy up.
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
penalty.save(sys.argv[1])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
def test_a_process_killed_during_a_save_leaves_the_old_file_whole(path):
    two_tasks()[1].save(path)
    old = path.read_bytes()
    result = subprocess.run([sys.executable, "-Bc", KILLED_WHILE_WRITING, path])
    assert result.returncode == -signal.SIGXFSZ
    assert path.read_bytes() == old


def test_a_missing_file_or_folder(path):
    _, penalty = two_tasks()
    with pytest.raises(FileNotFoundError, match="no file"):
        penalty.load(path)
    with pytest.raises(FileNotFoundError, match="folder exists"):
        penalty.save(path / "inside")
