"""Real runs in real processes, which the user's model kills or holds up at a known run."""

import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from limpet.lab import sweep

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses POSIX signals")

NETWORK = """
import os, signal, threading
from pathlib import Path
import torch
from limpet.lab import Benchmark
from limpet.lab.methods import METHODS

class Pull(METHODS["l2"]):
    pass

class Pairs(Benchmark):
    protocol = {"tasks": 2, "steps": 1}

    def tasks(self, settings, data_dir):
        return [{"x": torch.randn(10, 2), "y": torch.arange(10) % 2}] * 2

def build(outputs):
    here = Path(__file__).parent
    if torch.initial_seed() == 2 and (here / "hang").exists():
        (here / f"hanging-{os.getpid()}").touch()
        threading.Event().wait()
    if torch.initial_seed() == 2 and (here / "die").exists():
        (here / "die").unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(6, outputs))
"""
EXPERIMENT = """
methods = "l2"
strengths = [0.01, 100]
tuning_seeds = 1
seeds = "1-4"
steps = 10
rate = 0.02
device = "cpu"
model = "{module}:build"
method.l2.method = "{module}:Pull"
data = {{ file = "blobs.npz", classes_per_task = 2, scenario = "class-incremental" }}
"""


@pytest.fixture
def experiment(tmp_path, blobs, write_module):
    np.savez(tmp_path / "blobs.npz", x=blobs[0], y=blobs[1])
    path = tmp_path / "experiment.toml"
    path.write_text(EXPERIMENT.format(module=write_module(NETWORK)))
    return path


@pytest.fixture
def left_alone(experiment, tmp_path):
    sweep(experiment, tmp_path / "alone")
    return accuracies(tmp_path / "alone")


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Starts Python with some arguments, and ends it after the test."""
    monkeypatch.setenv("DASK_TEMPORARY_DIRECTORY", str(tmp_path))
    processes = []

    def start(*arguments, **options):
        processes.append(subprocess.Popen([sys.executable, *map(str, arguments)], **options))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


def accuracies(folder):
    paths = folder.glob("runs/*.json")
    return {path.name: json.loads(path.read_text())["accuracy"] for path in paths}


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.1)
    pytest.fail("It never happened.")


def test_a_worker_that_dies_takes_only_its_own_run(experiment, left_alone, tmp_path, monkeypatch):
    for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.setenv(variable, "2")
    (tmp_path / "die").touch()
    l2 = sweep(experiment, tmp_path / "out", workers=2)["l2"]
    ((failed, error),) = l2.failures.items()
    assert (failed.seed, l2.missing, l2.accuracy.seeds) == (2, 1, 3)
    assert "exit code -9" in error
    assert {record["threads"] for record in l2.records.values()} == {1}
    assert sweep(experiment, tmp_path / "out").missing == 0
    assert accuracies(tmp_path / "out") == left_alone


def test_a_killed_sweep_takes_its_workers_along_and_resumes(
    experiment, left_alone, tmp_path, launch
):
    out = tmp_path / "out"
    (tmp_path / "hang").touch()
    command = ("-c", "from limpet.cli import main; main()", "sweep", experiment)
    process = launch(*command, "--out", out, "--workers", 2, stdout=subprocess.PIPE)
    wait_until(lambda: list(tmp_path.glob("hanging-*")) and len(accuracies(out)) == 4)
    process.kill()
    process.communicate(timeout=300)  # the pipe closes only once the workers have gone too
    kept = {path: path.stat().st_ino for path in out.glob("runs/*.json")}
    (tmp_path / "hang").unlink()
    sweep(experiment, out)
    assert accuracies(out) == left_alone
    assert {path: path.stat().st_ino for path in kept} == kept


def test_a_cluster_finishes_although_a_worker_is_killed(
    experiment, left_alone, tmp_path, launch, monkeypatch
):
    pytest.importorskip("distributed")
    local = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
    card = tmp_path / "scheduler.json"
    scheduler = launch("-m", "dask", "scheduler", *local, "--port", 0, "--scheduler-file", card)
    wait_until(lambda: card.exists() and card.read_text().endswith("}"))
    address = json.loads(card.read_text())["address"]
    workers = [
        launch("-m", "dask", "worker", address, *local, "--nthreads", 1, "--no-nanny")
        for _ in range(2)
    ]
    monkeypatch.chdir(tmp_path)
    (module,) = (path.stem for path in tmp_path.glob("*.py"))
    own = {"benchmark": f"{module}:Pairs", "methods": f"{module}:Pull"}
    assert sweep(own, tmp_path / "own", cluster=address).missing == 0
    (tmp_path / "die").touch()
    assert sweep(experiment, tmp_path / "out", cluster=address).missing == 0
    assert accuracies(tmp_path / "out") == left_alone
    assert {worker.poll() for worker in workers} == {None, -signal.SIGKILL}

    # Without its scheduler, a sweep ends with a message: in the middle, and at the start.
    (tmp_path / "hang").touch()
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT", "2s")
    command = ("-c", "from limpet.cli import main; main()", "sweep", experiment)
    command += ("--out", tmp_path / "cut", "--cluster", address)
    client = launch(*command, stderr=subprocess.PIPE, text=True)
    wait_until(lambda: list(tmp_path.glob("hanging-*")))
    scheduler.kill()
    assert "Error: The Dask scheduler was lost" in client.communicate(timeout=300)[1]
    assert len(accuracies(tmp_path / "cut")) >= 2
    client = launch(*command, stderr=subprocess.PIPE, text=True)
    assert "Error: No Dask scheduler answers" in client.communicate(timeout=300)[1]
