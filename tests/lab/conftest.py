import gzip
import math
import os
import struct
import sys
import threading
import uuid
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from limpet import cli
from limpet.lab.data import cifar, mnist
from limpet.lab.records import Outcome, make_record
from limpet.lab.runs import tuning
from limpet.lab.sweeps import jobs

REAL_DATA = os.environ.get("LIMPET_DATA_DIR")


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """No test can reach a real download host or the user's cache."""
    monkeypatch.delenv("LIMPET_DATA_DIR", raising=False)
    monkeypatch.delenv("LIMPET_CACHE_DIR", raising=False)
    monkeypatch.setattr("pooch.os_cache", lambda name: tmp_path / "cache" / name)
    monkeypatch.setattr(mnist, "URL", "nowhere://mnist/")
    monkeypatch.setattr(cifar, "URL", "nowhere://cifar/")


@pytest.fixture
def real_data():
    if not REAL_DATA:
        pytest.skip("LIMPET_DATA_DIR is not set")
    return Path(REAL_DATA)


@pytest.fixture
def tuned(monkeypatch):
    """Stands in for the shipped tuned settings: empty, until a test fills it."""
    entries = {}
    monkeypatch.setattr(tuning, "shipped_entries", lambda: entries)
    return entries


@pytest.fixture
def mnist_dir(tmp_path):
    """Gzipped files in MNIST's format. Each digit is a bright bar of its own, under noise."""
    folder = tmp_path / "données mnist"
    folder.mkdir()
    random = np.random.default_rng(0)
    for part, count in (("train", 200), ("t10k", 100)):
        labels = (np.arange(count) % 10).astype(np.uint8)
        images = random.integers(0, 60, (count, 28, 28), np.uint8)
        images[np.arange(count), 2 * labels] = 255
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = struct.pack(f">I{array.ndim}I", 0x800 + array.ndim, *array.shape)
            content = gzip.compress(header + array.tobytes(), 1)
            (folder / f"{part}-{name}-ubyte.gz").write_bytes(content)
    return folder


@pytest.fixture
def cifar_dir(tmp_path, monkeypatch):
    """Random images in CIFAR-10's binary layout, ten to a file."""
    monkeypatch.setattr(cifar, "IMAGES_PER_BATCH", 10)
    folder = tmp_path / "cifar" / "cifar-10-batches-bin"
    folder.mkdir(parents=True)
    random = np.random.default_rng(0)
    for name in cifar.BATCHES:
        rows = random.integers(0, 256, (10, 3073), np.uint8)
        rows[:, 0] = np.arange(10)
        (folder / name).write_bytes(rows.tobytes())
    return folder.parent


@pytest.fixture
def serve(monkeypatch):
    """Serves a folder on 127.0.0.1. Gives its address and the list of paths asked for."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    servers = []

    def start(folder):
        requests = []

        class Handler(SimpleHTTPRequestHandler):
            def log_request(self, *_):
                requests.append(self.path)

        server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        servers.append(server)
        return f"http://127.0.0.1:{server.server_port}/", requests

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command line. Gives its exit status, standard output and standard error."""

    def invoke(*arguments):
        monkeypatch.setattr(sys, "argv", ["limpet", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return invoke


@pytest.fixture
def blobs():
    """Inputs of shape (2, 3) in four classes, each a cloud around a corner of its own."""
    labels = np.arange(200) % 4
    inputs = np.random.default_rng(0).normal(0, 0.3, (200, 6)).astype(np.float32)
    inputs[np.arange(200), labels] += 2
    return inputs.reshape(200, 2, 3), labels


@pytest.fixture
def write_module(tmp_path):
    """Writes a module into `tmp_path`, under a name that no other test has imported."""

    def write(source):
        name = f"networks_{uuid.uuid4().hex}"
        (tmp_path / f"{name}.py").write_text(source, encoding="utf-8")
        return name

    return write


@pytest.fixture
def scripted(monkeypatch, tuned):
    """Stands in for training, so that a test knows which strength must win.

    Validation accuracy peaks at strength 10 and test accuracy at 100; a seed adds its number.
    """

    class Script:
        def __init__(self):
            self.runs = []
            self.diverges = self.fails = lambda settings: False

    def pretend(settings, **_):
        script.runs.append(settings)
        if script.fails(settings):
            raise RuntimeError("out of <luck>")
        power = math.log10(settings.strength or 0.01)

        def matrix(peak):
            return [[80 - 5 * abs(power - peak) + settings.seed] * settings.tasks] * settings.tasks

        outcome = Outcome(matrix(2), matrix(1), curvature="As scripted.")
        outcome.seconds["total"] = 9.0 if settings.strength else 1.0
        outcome.state_bytes = 4000 if settings.strength else 0
        outcome.divergence = "Task 2: blown" if script.diverges(settings) else None
        scenario = "domain-incremental"
        return make_record(
            settings, outcome, scenario=scenario, classes=[], device="cpu", threads=1
        )

    script = Script()
    monkeypatch.setattr(jobs, "run", pretend)
    return script
