"""The releases' experiment files, records and sweep folders keep their meaning."""

import json
import re
import shutil

import numpy as np
import pytest

from limpet.lab import Settings, read_results, report, resolve, sweep
from tests.released import sweeps
from tests.released.commands import command
from tests.released.penalties import FILES
from tests.released.second.penalties import FILES as SECOND

# Another processor rounds otherwise, which may turn one of the digits' 360 test examples.
ONE_EXAMPLE = 0.3


def stored(name):
    return json.loads((FILES / name).read_bytes())


@pytest.mark.parametrize("name", sweeps.SWEEPS)
@pytest.mark.parametrize("files", [FILES, SECOND], ids=["first", "second"])
def test_a_half_finished_sweep_does_only_the_other_half_and_ends_as_it_did(files, name, tmp_path):
    folder = shutil.copytree(files / name, tmp_path / name)
    sweeps.write_own_data(folder)
    finished = {path: path.read_bytes() for path in folder.glob("out/runs/*.json")}
    released = stored(folder / "outcome.json")
    assert read_results(folder / "out").missing == len(released)

    results = sweep(folder / "experiment.toml", folder / "out")
    assert {path: path.read_bytes() for path in finished} == finished
    added = set(folder.glob("out/runs/*.json")) - finished.keys()
    seeds = [json.loads(path.read_bytes())["settings"]["seed"] for path in added]
    assert seeds == [2] * len(released)
    found = sweeps.outcome(results)
    assert list(found) == list(released)
    for row, expected in released.items():
        assert found[row]["strength"] == expected["strength"], row
        np.testing.assert_allclose(
            found[row]["accuracy"], expected["accuracy"], atol=ONE_EXAMPLE, err_msg=row
        )


def test_a_released_folder_gives_its_results_and_a_report(tmp_path):
    folder = shutil.copytree(FILES / "own" / "out", tmp_path / "out")
    (path,) = folder.glob("runs/ewc-exact_*.json")
    row = read_results(folder)["ewc-exact"]
    assert (row.strength, row.accuracy.mean) == (10, stored(path)["final_accuracy"])
    assert report(folder) == folder / "report.html"
    assert all((folder / name).is_file() for name in ("summary.csv", "runs.csv", "table.tex"))


def test_the_command_gives_a_released_record_again():
    (path,) = FILES.glob("digits/out/runs/kronecker_*.json")
    released = stored(path)
    options = "--strength 10 --seed 1 --tasks 3 --steps 8 --hidden 8 --device cpu --json"
    options += " --set rate=0.02 --set validation=0.1"
    record = json.loads(
        command("run", "permuted-digits", "--method", "kronecker", *options.split())
    )
    assert record.keys() >= released.keys()
    assert record["seconds"].keys() >= released["seconds"].keys()
    assert Settings(**record["settings"]) == Settings(**released["settings"])
    for key in ("status", "strength_source", "scenario", "classes", "warnings"):
        assert record[key] == released[key]
    for key in ("accuracy", "validation_accuracy", "final_accuracy", "mean_accuracy", "forgetting"):
        np.testing.assert_allclose(record[key], released[key], atol=3 * ONE_EXAMPLE, err_msg=key)


def test_every_benchmark_and_method_resolves_to_the_released_settings():
    protocols = stored("protocols.json")
    for pair, changes in protocols.items():
        benchmark, method = pair.split()
        released = Settings(**protocols[f"{benchmark} none"] | changes)
        found = resolve(benchmark, method, strength=1)
        if benchmark in ("permuted-mnist", "disjoint-mnist", "single-head-mnist"):
            step = {"restart_optimizer": True, "direction_decay": "none"}  # of docs/upgrading.md
            found = resolve(benchmark, method, strength=1, momentum=released.momentum, **step)
        assert found == released, pair


@pytest.mark.parametrize(
    ("name", "flags"),
    {
        "demo": "out",
        "run": "calibrate data-dir device epochs hidden json method seed set steps strength tasks",
        "sweep": "cluster data-dir device dry-run out set workers",
    }.items(),
)
def test_the_documented_flags_remain(name, flags):
    shown = re.findall(r"--([a-z-]+)", command(name, "--help"))
    assert set(shown) >= set(flags.split())
