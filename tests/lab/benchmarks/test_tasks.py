import numpy as np
import pytest
import torch

from limpet.lab import resolve
from limpet.lab.benchmarks import BENCHMARKS
from limpet.lab.benchmarks.batches import shuffled
from limpet.lab.benchmarks.examples import Examples
from limpet.lab.benchmarks.tasks import make_tasks
from limpet.lab.data.dataset import Dataset

# The first pixel of an example is its number, and its label is that number's last digit.
NUMBERS = np.arange(300)
INPUTS = NUMBERS[:, None] + 1000 * np.arange(8)
DATA = Dataset(INPUTS[:200], NUMBERS[:200] % 10, INPUTS[200:], NUMBERS[200:] % 10, classes=10)


def tasks_of(name, **choices):
    settings = resolve(name, "none", **choices)
    return make_tasks(DATA, BENCHMARKS[name], settings, torch.device("cpu"))


def test_split_tasks_share_out_the_classes_by_seed():
    tasks = tasks_of("split-mnist", seed=1)
    order = [digit for task in tasks for digit in task.classes]
    assert sorted(order) == list(range(10))
    assert order != [digit for task in tasks_of("split-mnist", seed=2) for digit in task.classes]
    for task in tasks:
        assert tuple(order[task.outputs]) == task.classes
        for part in (task.train, task.test):
            assert [order[label] for label in part.labels] == (part.inputs[:, 0] % 10).tolist()


def test_disjoint_keeps_the_published_order():
    assert [t.classes for t in tasks_of("disjoint-mnist")] == [(0, 1, 2, 3, 4), (5, 6, 7, 8, 9)]


def test_validation_data_is_taken_out_of_training():
    for task in tasks_of("single-head-mnist", validation=0.25):
        train, held_out = (set(p.inputs[:, 0].tolist()) for p in (task.train, task.validation))
        assert (len(train), len(held_out), len(train | held_out)) == (30, 10, 40)
        assert max(held_out) < 200
    with pytest.raises(ValueError, match="holds out 0"):
        tasks_of("single-head-mnist", validation=0.001)


def test_permuted_tasks_share_their_data_and_differ_in_pixel_order():
    tasks = tasks_of("permuted-mnist", tasks=5, validation=0.1)
    assert len({task.train.inputs.data_ptr() for task in tasks}) == 1
    orders = [
        {tuple((p.take(slice(1))[0][0] // 1000).tolist()) for p in (t.train, t.validation, t.test)}
        for t in tasks
    ]
    assert [len(order) for order in orders] == [1] * 5
    assert len(set.union(*orders)) == 5


def test_an_epoch_holds_each_example_once_in_a_new_order():
    examples = Examples(torch.arange(10.0), torch.arange(10))
    stream = shuffled(examples, 4, torch.Generator().manual_seed(0))
    batches = [next(stream) for _ in range(6)]
    assert [len(labels) for _, labels in batches] == [4, 4, 2, 4, 4, 2]
    assert all(inputs.tolist() == labels.tolist() for inputs, labels in batches)
    first, second = torch.cat([labels for _, labels in batches]).view(2, 10).tolist()
    assert first != second
    assert sorted(first) == sorted(second) == list(range(10))
