import gzip
import os
import struct
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from limpet.lab import cli, tuning
from limpet.lab.data import cifar, mnist

REAL_DATA = os.environ.get("LIMPET_DATA_DIR")


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """No test can reach a real download host or the user's cache."""
    monkeypatch.delenv("LIMPET_DATA_DIR", raising=False)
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
