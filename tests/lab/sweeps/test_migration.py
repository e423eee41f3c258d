"""Folders of earlier releases. tests/released resumes real ones; these are made to look alike."""

import hashlib
import json
import sys
from pathlib import Path

import numpy as np
import pytest

from limpet.lab import OwnData, read_experiment, read_results, resolve, sweep
from limpet.lab.sweeps.folder import SweepFolder
from limpet.lab.sweeps.reading import read_for_folder
from limpet.lab.sweeps.schedule import Schedule

RESULTS = Path(__file__).parents[3] / "results"


def as_of_a_release(folder, **changes):
    for path in folder.glob("runs/*.json"):
        record = json.loads(path.read_text())
        del record["settings"]["lora_rank"]
        record["settings"] |= changes
        path.write_text(json.dumps(record))


@pytest.mark.parametrize("folder", sorted(RESULTS.glob("*/runs")), ids=lambda x: x.parent.name)
def test_the_published_sweeps_resume_with_no_run_repeated(folder):
    out = folder.parent
    if "backbone" in out.with_suffix(".toml").read_text():
        pytest.skip("it needs a pretrained model")
    experiment = read_for_folder(out.with_suffix(".toml"), {}, out)
    schedule = Schedule(experiment, SweepFolder(out).read_records(experiment))
    assert schedule.left.total() == read_results(out).missing


def test_a_models_runs_count_until_its_helper_module_changes(
    scripted, tmp_path, write_module, monkeypatch
):
    helper = write_module("WIDTH = 3")
    source = f"from {helper} import WIDTH\ndef build():\n    return WIDTH"
    module = write_module(source)
    monkeypatch.chdir(tmp_path)
    experiment = {"benchmark": "permuted-digits", "methods": "none", "model": f"{module}:build"}
    sweep(experiment, "out")
    as_of_a_release(tmp_path / "out", model_code=hashlib.sha256(source.encode()).hexdigest())
    for _ in range(2):
        assert (sweep(experiment, "out").missing, len(scripted.runs)) == (0, 1)
    (tmp_path / f"{helper}.py").write_text("WIDTH = 40")
    del sys.modules[helper], sys.modules[module]
    assert (sweep(experiment, "out").missing, len(scripted.runs)) == (0, 2)


@pytest.mark.filterwarnings("ignore:The (labels|space)")
@pytest.mark.parametrize("labels", [["10", "2", "3", "4"], ["cat", "cat ", "dog", "emu"]])
def test_own_data_keeps_its_classes(scripted, tmp_path, labels):
    data = {"files": {"x": np.arange(40.0), "y": np.array(labels * 10)}, "classes_per_task": 2}
    former = OwnData(**data, class_order="text", trim_labels=False)
    sweep({"data": former, "methods": "none"}, tmp_path)
    as_of_a_release(tmp_path)
    sweep({"data": data, "methods": "none", "seeds": "0-1"}, tmp_path)
    assert [run.data for run in scripted.runs] == [former.digest] * 2


def test_a_linear_model_keeps_its_softmax(scripted, tmp_path, mnist_dir):
    experiment = {"benchmark": "disjoint-mnist", "methods": "l2", "hidden": []}
    sweep(experiment | {"train_classes": "current"}, tmp_path, data_dir=mnist_dir)
    as_of_a_release(tmp_path)
    sweep(experiment | {"seeds": "0-1"}, tmp_path, data_dir=mnist_dir)
    assert [run.train_classes for run in scripted.runs] == ["current"] * 2


def test_a_row_keeps_the_shipped_strength_that_it_began_with(scripted, tuned, tmp_path):
    experiment = {"benchmark": "permuted-digits", "methods": "l2"}
    tuned["permuted-digits"] = {"l2": [{"strength": 7}]}
    sweep(experiment, tmp_path)
    as_of_a_release(tmp_path)
    tuned["permuted-digits"] = {"l2": [{"strength": 9}]}
    sweep(read_experiment(experiment, seeds="0-1"), tmp_path)
    sweep(read_experiment(experiment, epochs=1), tmp_path)
    assert [(run.strength, run.seed) for run in scripted.runs] == [(7, 0), (7, 1), (9, 0)]


def test_a_released_sweep_of_the_first_reading_resumes_under_it(scripted, tmp_path, monkeypatch):
    monkeypatch.setattr("limpet.lab.sweeps.sweeping._check_context", lambda *_: None)
    methods = ["none", "hf-momentum", "kronecker", "kronecker-tuned"]
    experiment = {"benchmark": "disjoint-mnist", "methods": methods, "retrain": True}
    first = {"restart_optimizer": True, "direction_decay": "none"}
    rows = {name: first | {"momentum": 0.5} for name in methods} | {"kronecker-tuned": first}
    sweep(experiment | {"method": rows}, tmp_path / "old")
    as_of_a_release(tmp_path / "old")
    runs = len(scripted.runs)
    assert (sweep(experiment, tmp_path / "old").missing, len(scripted.runs)) == (0, runs)
    settings = sweep(experiment, tmp_path / "new")["hf-momentum"].entry.settings
    assert (settings.restart_optimizer, settings.momentum, settings.direction_decay) == (
        False,
        0.9,
        0.5,
    )
    assert resolve("disjoint-mnist", "hf-momentum", optimizer="sgd").direction_decay is None
