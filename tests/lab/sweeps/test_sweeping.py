import errno
import json
import os
import shutil
from pathlib import Path

import pytest

from limpet.lab import read_experiment, read_results, sweep
from limpet.lab.runs.devices import device_of_worker
from limpet.lab.sweeps.folder import SweepFolder
from limpet.lab.sweeps.forecast import Forecast, time_left
from limpet.lab.sweeps.schedule import Schedule

FIXTURES = Path(__file__).parents[1] / "fixtures"
SMALL = {
    "benchmark": "permuted-digits",
    "methods": ["none", "l2"],
    "strengths": [1, 10, 100],
    "seeds": [1, 3],
}


def made(runs, method="l2"):
    return sorted((run.strength, run.seed) for run in runs if run.method == method)


def test_the_strength_is_chosen_on_validation_and_reported_on_test_data(scripted, tmp_path):
    results = sweep(SMALL, tmp_path)
    l2 = results["l2"]
    assert (l2.strength, l2.edge, l2.remarks) == (10, None, [])
    assert l2.accuracy == pytest.approx((77, 1, 2))  # of 76 and 78
    assert len(scripted.runs) == len(list(tmp_path.glob("runs/*.json"))) == 8
    assert {run.validation for run in scripted.runs} == {0.1}


@pytest.mark.parametrize(
    ("strengths", "edge"), [([10, 100], "lowest"), ([0, 1], "highest"), ([0, 1e6], None), (5, None)]
)
def test_a_best_strength_at_the_edge_is_flagged(scripted, tmp_path, strengths, edge):
    l2 = sweep({**SMALL, "strengths": strengths}, tmp_path)["l2"]
    assert (l2.edge, any("widen" in remark for remark in l2.remarks)) == (edge, edge is not None)


def test_further_seeds_run_only_at_the_best_strength(scripted, tmp_path):
    results = sweep({**SMALL, "tuning_seeds": 1, "seeds": "1-3"}, tmp_path)
    assert made(scripted.runs) == [(1, 1), (10, 1), (10, 2), (10, 3), (100, 1)]
    assert (results["l2"].accuracy.seeds, results.missing) == (3, 0)


def test_retraining_holds_nothing_out_of_the_final_runs(scripted, tmp_path):
    results = sweep({**SMALL, "tuning_seeds": 1, "retrain": True}, tmp_path)
    assert made(run for run in scripted.runs if run.validation) == [(1, 1), (10, 1), (100, 1)]
    for method in results.methods:
        assert [each["settings"]["validation"] for each in method.final.records] == [0, 0]


def test_adding_seeds_or_strengths_runs_only_the_new_ones(scripted, tmp_path):
    sweep(SMALL, tmp_path)
    scripted.runs.clear()
    sweep({**SMALL, "strengths": [1, 1e1, 3, 100], "seeds": [5, 3, 1]}, tmp_path)
    assert made(scripted.runs) == [(1, 5), (3, 1), (3, 3), (3, 5), (10, 5), (100, 5)]
    assert made(scripted.runs, "none") == [(0, 5)]
    scripted.runs.clear()
    sweep({**SMALL, "rate": 0.5}, tmp_path)
    assert len(scripted.runs) == 8


def test_two_rows_share_the_runs_that_they_have_in_common(scripted, tmp_path):
    again = {"methods": ["l2", "again"], "method": {"again": {"method": "l2", "strengths": [10]}}}
    results = sweep({**SMALL, **again}, tmp_path)
    assert (len(scripted.runs), results["again"].accuracy) == (6, results["l2"].accuracy)


def test_a_strength_that_diverged_is_recorded_and_not_chosen(scripted, tmp_path):
    scripted.diverges = lambda run: (run.strength, run.seed) == (10, 1)
    l2 = sweep(SMALL, tmp_path)["l2"]
    assert (l2.strength, l2.tuning[10].diverged, l2.missing) == (1, 1, 0)
    assert "1 run diverged" in l2.remarks


def test_no_final_run_follows_if_every_strength_diverged(scripted, tmp_path):
    scripted.diverges = lambda run: run.method == "l2"
    l2 = sweep({**SMALL, "retrain": True}, tmp_path)["l2"]
    assert (l2.strength, l2.accuracy, l2.missing, len(made(scripted.runs))) == (None, None, 0, 6)


def test_an_unfinished_grid_is_compared_on_the_same_seeds(scripted, tmp_path):
    scripted.fails = lambda run: (run.strength, run.seed) == (10, 19)
    l2 = sweep({**SMALL, "seeds": [1, 19]}, tmp_path)["l2"]
    assert (l2.strength, l2.is_provisional) == (10, True)


def test_a_failure_is_reported_the_others_go_on_and_it_is_tried_again(scripted, command, tmp_path):
    arguments = ("sweep", FIXTURES / "experiment-format-1.toml", "--out", tmp_path)
    scripted.fails = lambda run: (run.method, run.seed) == ("none", 1)
    status, out, err = command(*arguments)
    assert (status, len(list(tmp_path.glob("runs/*.json")))) == (1, 6)
    assert "none, seed 1: FAILED. RuntimeError: out of <luck>" in err
    assert "none: 1 run failed" in out
    scripted.fails, scripted.runs = lambda run: False, []
    status, out, err = command(*arguments)
    assert (status, len(scripted.runs), list(tmp_path.glob("failures/*"))) == (0, 1, [])
    assert "[7/7, about 0 s left]" in err


def test_records_from_before_a_setting_existed_still_count(scripted, tmp_path):
    shutil.copytree(FIXTURES / "sweep-format-1", tmp_path, dirs_exist_ok=True)
    (path,) = tmp_path.glob("runs/*.json")
    record = json.loads(path.read_text())
    assert not {"model", "data", "clip_norm"} & record["settings"].keys()
    assert read_results(tmp_path)["none"].accuracy.mean == record["final_accuracy"]
    sweep(FIXTURES / "experiment-format-1.toml", tmp_path)
    assert made(scripted.runs, "none") == [(0, 2)]


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:100],
        lambda text: "[]",
        lambda text: text.replace('"final_accuracy"', '"other"'),
        lambda text: text.replace('"tasks": 10', '"tasks": 9'),
    ],
)
def test_a_damaged_record_is_named_and_made_again(scripted, tmp_path, capsys, damage):
    sweep(SMALL, tmp_path)
    path = min(tmp_path.glob("runs/*.json"))
    path.write_text(damage(path.read_text()))
    assert (read_results(tmp_path).missing, sweep(SMALL, tmp_path).missing) == (1, 0)
    assert f"{path.name} is damaged" in capsys.readouterr().err
    assert len(scripted.runs) == 9


@pytest.mark.parametrize("change", [('"format": 1', '"format": 2'), ('"rate"', '"novelty"')])
def test_a_record_from_a_newer_version_is_refused_and_kept(scripted, tmp_path, change):
    sweep(SMALL, tmp_path)
    path = min(tmp_path.glob("runs/*.json"))
    path.write_text(newer := path.read_text().replace(*change))
    with pytest.raises(ValueError, match=f"{path.name}.*Upgrade"):
        sweep(SMALL, tmp_path)
    assert path.read_text() == newer


def test_a_full_disk_is_a_clear_error_and_finished_records_survive(scripted, tmp_path, monkeypatch):
    def fill_up(_):
        if len(scripted.runs) > 3:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fill_up)
    with pytest.raises(OSError, match=r"No space left on device.*is kept"):
        sweep(SMALL, tmp_path)
    assert (len(list((tmp_path / "runs").iterdir())), read_results(tmp_path).missing) == (3, 5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "with --out"),
        ("--out a --workers 0", "workers must be"),
        ("--out a --workers 2 --cluster 127.0.0.1:1", "not both"),
        ("--out a --device abacus", "'abacus' can't be used"),
        ("--out a --data-dir . --set benchmark=split-mnist", "Found no train-images"),
        ("--out file/a", "Could not write"),
    ],
)
def test_what_would_fail_every_run_is_one_error(
    scripted, command, tmp_path, monkeypatch, options, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    status, _, err = command("sweep", FIXTURES / "experiment-format-1.toml", *options.split())
    assert (status, scripted.runs) == (1, [])
    assert message in err.partition("Error: ")[2]


def test_the_time_left_weighs_each_method_by_its_cost(scripted, tmp_path):
    sweep(SMALL, tmp_path)
    records, now = SweepFolder(tmp_path).read_records(), [0]
    schedule = Schedule(read_experiment(SMALL), {})
    forecast = Forecast(schedule, lambda: now[0])
    assert forecast.seconds_left() is None
    for _ in range(2):  # one run of 1 s and one of 9 s, on workers that take 20 s over them
        run = schedule.ready.popleft()
        schedule.end(run, records[run])
        forecast.end(run)
    now[0] = 20
    assert (forecast.ended, forecast.total, forecast.seconds_left()) == (2, 8, 2 * (1 + 5 * 9))
    assert [time_left(92), time_left(7260)] == ["about 2 min left", "about 2 h 1 min left"]


@pytest.mark.parametrize(
    ("wanted", "gpus", "shares"),
    [
        ("auto", 0, "cpu cpu cpu"),
        ("auto", 2, "cuda:0 cuda:1 cuda:0"),
        ("cuda", 4, "cuda:0 cuda:1 cuda:2"),
        ("cuda:1, cuda:3", 4, "cuda:1 cuda:3 cuda:1"),
        ("cpu", 2, "cpu cpu cpu"),
    ],
)
def test_workers_take_the_gpus_in_turn(monkeypatch, wanted, gpus, shares):
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    assert [device_of_worker(wanted, worker) for worker in range(3)] == shares.split()
