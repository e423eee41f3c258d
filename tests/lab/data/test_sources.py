import pickle
import random
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ChainDataset, DataLoader, Dataset, TensorDataset

from limpet.errors import ArgumentError, MismatchError, UnreadableError
from limpet.lab import OwnData, resolve, run, sweep
from limpet.lab.benchmarks.tasks import make_tasks

SHORT = {"steps": 8, "hidden": 8, "rate": 0.02, "batch_size": 16}
MODULE = """
import torch
from torch.utils.data import TensorDataset, random_split

def blobs():
    labels = torch.arange(60) % 4
    train, test = random_split(TensorDataset(torch.randn(60, 4) + SHIFT, labels), [40, 20])
    return {"train": train, "test": test}
"""


class Made(Dataset):
    def __init__(self, make, length=20):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, number):
        return self.make(number)


def first_task(data):
    settings = resolve(data, "none")
    return make_tasks(data.load()[0], data.benchmark, settings, torch.device("cpu"))[0]


@pytest.mark.parametrize("method", ["joint", "ewc-exact", "hf-eigenvector", "si"])
@pytest.mark.parametrize("cut", [{"classes_per_task": 2}, {"permute": True}])
def test_a_dataset_gives_the_run_that_its_arrays_give(blobs, method, cut):
    x, y = (each[:60] for each in blobs)
    streamed, held = (
        run(resolve(data, method, tasks=2, validation=0.2, **SHORT), data=data)
        for data in (
            OwnData(TensorDataset(torch.tensor(x), torch.tensor(y)), **cut),
            OwnData({"x": x, "y": y}, **cut),
        )
    )
    assert streamed["status"] == "finished"
    for key in ("accuracy", "validation_accuracy", "classes"):
        assert streamed[key] == held[key]


@pytest.mark.parametrize(
    "item",
    [
        lambda x, y: (torch.tensor(x, dtype=torch.bfloat16, requires_grad=True), torch.tensor([y])),
        lambda x, y: [np.array(x), np.eye(2)[y], "a task's number, or other extras"],
        lambda x, y: {"pixel_values": torch.tensor(x), "Label": np.int8(y), "id": 3},
    ],
)
def test_examples_may_come_in_any_usual_form(item):
    plain, other = (
        OwnData(Made(lambda n, form=form: form([n / 2, 1.0], n % 2)), permute=True)
        for form in (lambda x, y: (x, y), item)
    )
    assert other.digest == plain.digest


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.bfloat16(),
        lambda x: x.to(torch.float8_e4m3fn),
        lambda x: x.requires_grad_() * 1,
        lambda x: list(x.bfloat16().requires_grad_()),
        lambda x: x.to_sparse(),
    ],
)
def test_any_tensor_stands_for_its_values(form):
    x, y = torch.arange(40.0).view(20, 2) % 8, torch.arange(20) % 2
    plain = OwnData({"x": x.numpy().copy(), "y": y.numpy()}, permute=True)
    assert OwnData({"x": form(x), "y": y.bfloat16()}, permute=True).digest == plain.digest


def test_pil_images_may_differ_and_names_are_in_natural_order():
    def make(n):
        return Image.new("RGB" if n % 3 else "L", (4 + n, 5), "grey"), "10" if n % 2 else "2"

    (data,) = OwnData(Made(make), permute=True).load()
    assert data.names == ("2", "10")
    assert data.scaled(data.test_inputs) == pytest.approx(np.full((4, 3, 5, 5), 128 / 255))


def test_augmentation_is_fresh_in_training_and_fixed_elsewhere():
    def make(n):
        return [n, torch.rand(()).item(), np.random.rand(), random.random()], n % 2

    states = torch.get_rng_state(), np.random.get_state()[2], random.getstate()
    data = OwnData(Made(make), classes_per_task=2)
    examples, again, rows = first_task(data).train, first_task(data).train, torch.arange(4)
    first, second = examples.take(rows)[0], examples.take(rows)[0]
    assert (first == second).all(0).tolist() == [True, False, False, False]
    assert torch.equal(again.take(rows)[0], first)
    assert torch.equal(examples.take(slice(4))[0], examples.take(slice(4))[0])
    assert torch.equal(torch.get_rng_state(), states[0])
    assert (np.random.get_state()[2], random.getstate()) == states[1:]


def test_a_list_of_pairs_is_a_dataset(blobs):
    pairs = list(zip(*blobs, strict=True))
    expected = OwnData(TensorDataset(*map(torch.from_numpy, blobs)), permute=True).digest
    assert OwnData(pairs, permute=True).digest == expected
    assert OwnData([pairs[:100], pairs[100:]]).most_tasks == 2


def test_a_changed_dataset_is_noticed():
    x, y = torch.zeros(20, 2), torch.arange(20) % 2
    data = OwnData(TensorDataset(x, y), permute=True)
    assert pickle.loads(pickle.dumps(data)).load()[0].classes == 2
    x[13, 1] = 1e-6
    with pytest.raises(MismatchError, match="has changed"):
        data.load()


def test_an_experiment_file_names_a_function_beside_it(tmp_path, write_module):
    def swept(shift):
        module = write_module(f"SHIFT = {shift}{MODULE}")
        path = tmp_path / "e.toml"
        path.write_text(
            f"methods = 'none'\nsteps = 1\n[data]\nfile = '{module}:blobs'\nclasses_per_task = 2"
        )
        assert not sweep(path, tmp_path / "out").missing
        return len(list((tmp_path / "out/runs").iterdir()))

    assert [swept(0), swept(0), swept(1)] == [1, 1, 2]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (Made(None, 0), "is empty"),
        (Made(lambda n: torch.zeros(2)), "it is a Tensor. Return a pair"),
        (Made(lambda n: {"a": 1, "label": 0}), r"a mapping of \['a', 'label'\]"),
        (Made(lambda n: ([1 / (7 - n)], n % 2)), "example 7 .*ZeroDivisionError"),
        (Made(lambda n: ([np.nan if n == 7 else 0], n % 2)), r"inputs\[7\] holds NaN"),
        (Made(lambda n: ([0.0] * (1 + n // 7), n % 2)), r"example 7 is numbers of shape \(2,\)"),
        (Made(lambda n: ("some text", n % 2)), "must be real numbers"),
        (Made(lambda n: ([0.0], n / 2)), r"labels\[1\] is 0.5"),
        (Made(lambda n: ([0.0], [0] * (1 + n % 2))), "labels differ in shape"),
        (DataLoader(Made(None)), "Give its `.dataset`"),
        (ChainDataset([]), "needs __len__ and __getitem__"),
        (np.zeros((4, 2)), "ndarray. Own data is an .npz file"),
        ([[Made(None), Made(None)]], "Name the parts"),
        ("nowhere.npz", "no such file or folder"),
        ("json:nothing", "has no function 'nothing'"),
        ("json:loads", "with no arguments failed .TypeError"),
    ],
)
def test_a_source_that_does_not_fit_is_told_why(source, message):
    with pytest.raises(ArgumentError, match=message):
        OwnData(source, permute=True)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.csv", lambda path: path.write_text("x,y\n1,0\n")),
        ("a.npy", lambda path: np.save(path, np.zeros(3))),
        ("a.pt", lambda path: torch.save({"x": torch.zeros(3)}, path)),
        ("a.pkl", lambda path: path.write_bytes(pickle.dumps({}))),
        ("a.png", lambda path: Image.new("L", (1, 1)).save(path)),
        ("a.zip", lambda path: zipfile.ZipFile(path, "w").close()),
    ],
)
def test_any_other_file_is_told_what_is_accepted(tmp_path, name, save):
    save(tmp_path / name)
    with pytest.raises(UnreadableError, match=f"{name} can't.*npz.*folder.*Dataset"):
        OwnData(tmp_path / name, permute=True)
