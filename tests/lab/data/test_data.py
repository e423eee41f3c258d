import gzip
import hashlib
import random
import shutil
import struct
import subprocess
import sys
import tarfile
import tracemalloc

import numpy as np
import pytest

from limpet.lab.data import cifar, mnist

IMAGES = "train-images-idx3-ubyte.gz"
LABELS = "train-labels-idx1-ubyte.gz"
ERROR_PAGE = b"<!doctype html><h1>403 Forbidden</h1>"


@pytest.mark.parametrize("folder", [".", "MNIST/raw"])
@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_mnist_is_read_in_every_layout(mnist_dir, tmp_path, folder, suffix):
    target = tmp_path / "copy" / folder
    target.mkdir(parents=True)
    for path in mnist_dir.iterdir():  # unzipped under either name, as browsers leave them
        (target / (path.stem + suffix)).write_bytes(gzip.decompress(path.read_bytes()))
    data = mnist.load_mnist(tmp_path / "copy")
    assert np.array_equal(data.train_inputs, mnist.load_mnist(mnist_dir).train_inputs)
    assert data.train_labels[:4].tolist() == [0, 1, 2, 3]
    assert (data.train_inputs[3].reshape(28, 28)[6] == 255).all()


@pytest.mark.parametrize(
    ("name", "damage", "finding"),
    [
        (IMAGES, lambda old: ERROR_PAGE, "doctype"),
        (IMAGES, lambda old: b"", "starts with"),
        (IMAGES, lambda old: old[: len(old) // 2], "can't be unzipped"),
        (IMAGES, lambda old: old[:-8] + bytes(8), "can't be unzipped"),
        (IMAGES, lambda old: gzip.decompress(old)[:-1], "holds only"),
        (IMAGES, lambda old: gzip.decompress(old) + b"x", "holds more"),
        (IMAGES, lambda old: struct.pack(">4I", 0x803, 2**32 - 1, 28, 28), "header claims"),
        (IMAGES, lambda old: struct.pack(">4I", 0x803, 10**6, 28, 28), "holds only 0"),
        (IMAGES, lambda old: struct.pack(">4I", 0x803, 1, 2, 2) + bytes(4), "shape"),
        (LABELS, lambda old: struct.pack(">2I", 0x801, 3) + bytes(3), "3 labels for 200"),
        (LABELS, lambda old: gzip.decompress(old)[:-1] + b"\x2a", "label 42"),
    ],
)
def test_damaged_mnist_is_named_without_a_large_allocation(mnist_dir, name, damage, finding):
    (mnist_dir / name).write_bytes(damage((mnist_dir / name).read_bytes()))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"{name} is damaged.*{finding}"):
            mnist.load_mnist(mnist_dir)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


@pytest.fixture
def mnist_requests(mnist_dir, serve, monkeypatch):
    url, requests = serve(mnist_dir)
    sums = {
        path.stem: hashlib.sha256(path.read_bytes()).hexdigest() for path in mnist_dir.iterdir()
    }
    monkeypatch.setattr(mnist, "URL", url)
    monkeypatch.setattr(mnist, "SHA256", sums)
    return requests


def test_mnist_is_downloaded_once(mnist_requests):
    assert len(mnist.load_mnist(None).train_labels) == 200
    assert len(mnist.load_mnist(None).test_labels) == 100
    assert len(mnist_requests) == 4


@pytest.mark.parametrize("fault", ["error page", "half", "missing"])
def test_a_bad_download_leaves_the_cache_clean(mnist_requests, mnist_dir, tmp_path, fault):
    served = mnist_dir / IMAGES
    whole = served.read_bytes()
    served.write_bytes(ERROR_PAGE if fault == "error page" else whole[: len(whole) // 2])
    if fault == "missing":
        served.unlink()
    with pytest.raises(OSError, match=f"Could not download {IMAGES}"):
        mnist.load_mnist(None)
    assert [path for path in (tmp_path / "cache").rglob("*") if path.is_file()] == []
    served.write_bytes(whole)
    assert len(mnist.load_mnist(None).train_labels) == 200


def pack(cifar_dir):
    archive = cifar_dir / cifar.ARCHIVE
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(cifar_dir / "cifar-10-batches-bin", "cifar-10-batches-bin")
    shutil.rmtree(cifar_dir / "cifar-10-batches-bin")
    return archive


def test_cifar_is_the_same_unpacked_packed_and_downloaded(cifar_dir, serve, monkeypatch):
    first_row = (cifar_dir / "cifar-10-batches-bin" / "data_batch_1.bin").read_bytes()[:3073]
    unpacked = cifar.load_cifar10(cifar_dir)
    assert unpacked.train_inputs.shape == (50, 3, 32, 32)
    assert unpacked.train_inputs[0, 1].tobytes() == first_row[1025:2049]
    monkeypatch.setattr(cifar, "SHA256", hashlib.sha256(pack(cifar_dir).read_bytes()).hexdigest())
    monkeypatch.setattr(cifar, "URL", serve(cifar_dir)[0])
    for data in (cifar.load_cifar10(cifar_dir), cifar.load_cifar10(None)):
        assert np.array_equal(data.train_inputs, unpacked.train_inputs)
        assert np.array_equal(data.test_labels, unpacked.test_labels)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "damage", [lambda old: ERROR_PAGE, lambda old: old[: 5 * 3073], lambda old: b"\xff" + old[1:]]
)
def test_damaged_cifar_is_named(cifar_dir, packed, damage):
    path = pack(cifar_dir) if packed else cifar_dir / "cifar-10-batches-bin" / "data_batch_3.bin"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"{path.name} is damaged"):
        cifar.load_cifar10(cifar_dir)


def mutated(content, generator, reach):
    """With one byte changed, dropped or doubled among the first `reach`, or cut short."""
    place = generator.randrange(min(reach, len(content)))
    head, byte, tail = content[:place], content[place], content[place + 1 :]
    changed = byte ^ generator.randrange(1, 256)
    return head + generator.choice([bytes([changed]) + tail, tail, bytes([byte] * 2) + tail, b""])


def refusals(path, load, reach, tries):
    """How many damaged copies are refused by name. All the others must give the clean data."""
    whole, clean, generator, refused = path.read_bytes(), load(), random.Random(0), []
    for _ in range(tries):
        path.write_bytes(mutated(whole, generator, reach))
        try:
            data = load()
        except ValueError as error:
            refused.append(str(error))
        else:
            for part in ("train_inputs", "train_labels", "test_inputs", "test_labels"):
                assert np.array_equal(getattr(data, part), getattr(clean, part))
    assert all(f"{path.name} is damaged" in message for message in refused)
    return len(refused)


# A changed pixel of an unzipped file is just another image, so only its header is damaged.
@pytest.mark.parametrize(("zipped", "reach"), [(False, 16), (True, 40), (True, 10**9)])
def test_fuzzed_idx_is_refused_or_right(mnist_dir, zipped, reach):
    path = mnist_dir / IMAGES
    if not zipped:
        path.write_bytes(gzip.decompress(path.read_bytes()))
    assert refusals(path, lambda: mnist.load_mnist(mnist_dir), reach, 150) > 100


@pytest.mark.parametrize("reach", [600, 10**9])
def test_fuzzed_cifar_is_refused_or_right(cifar_dir, reach):
    assert refusals(pack(cifar_dir), lambda: cifar.load_cifar10(cifar_dir), reach, 150) > 100


def test_real_mnist(real_data):
    data = mnist.load_mnist(real_data)
    assert (data.train_inputs.shape, data.test_inputs.shape) == ((60000, 784), (10000, 784))
    assert data.train_inputs.mean() / data.scale == pytest.approx(0.1307, abs=1e-4)


def test_real_cifar_is_standardised(real_data, tmp_path):
    if (real_data / "unpack-cifar").exists():
        subprocess.run([sys.executable, real_data / "unpack-cifar", tmp_path], check=True)
        real_data = tmp_path
    elif not (real_data / "cifar-10-batches-bin").exists():
        pytest.skip("LIMPET_DATA_DIR holds no CIFAR-10")
    data = cifar.load_cifar10(real_data)
    assert np.bincount(data.train_labels).tolist() == [5000] * 10
    sample = (data.train_inputs[::20] - data.centre) / data.scale
    assert sample.mean((0, 2, 3)) == pytest.approx([0, 0, 0], abs=0.04)
    assert sample.std((0, 2, 3)) == pytest.approx([1, 1, 1], abs=0.04)
