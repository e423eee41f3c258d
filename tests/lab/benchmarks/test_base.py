"""A user's benchmark."""

import pytest

from limpet.lab import resolve, run

HEAD = "import numpy as np, torch\nfrom limpet.lab import Benchmark\n\nclass Mine(Benchmark):\n"
PROTOCOL = "    protocol = {'tasks': 2, 'steps': 2, 'hidden': [4]}\n"
NOISE = """    def tasks(self, settings, data_dir):
        for labels in (["b", "a"], ["c", "d", "e"]):
            yield {"x": torch.randn(300, 2), "y": np.random.choice(labels, 300)}
"""


@pytest.fixture
def record_of(write_module, tmp_path, monkeypatch):
    def make(body, **choices):
        module = write_module(HEAD + body)
        monkeypatch.syspath_prepend(tmp_path)
        return run(resolve(f"{module}:Mine", "none", **choices))

    return make


def test_the_seed_fixes_what_it_draws_from_the_global_generators(record_of):
    first, again, other = (record_of(PROTOCOL + NOISE, seed=seed) for seed in (1, 1, 2))
    assert first["accuracy"] == again["accuracy"] != other["accuracy"]
    assert first["classes"] == [["a", "b"], ["c", "d", "e"]]


def test_it_may_cut_a_built_in_data_set(record_of):
    cut = "    dataset, first_task_classes, classes_per_task = 'digits', 4, 3\n"
    assert record_of(PROTOCOL + cut)["classes"] == [[0, 1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (NOISE, "Give the number of its tasks"),
        (PROTOCOL, "dataset must be 'mnist'"),
        (PROTOCOL + NOISE + "    scenario = 'class'", "scenario must be 'task-incremental'"),
        (PROTOCOL.replace("steps", "step") + NOISE, "Did you mean 'steps'"),
        (PROTOCOL.replace("2", "3") + NOISE, "has only 2 tasks"),
        (PROTOCOL + "    def tasks(self, settings, data_dir): pass", "returned a NoneType"),
        (PROTOCOL + "    def tasks(self): pass", r"tasks\(self, settings, data_dir\)"),
        (PROTOCOL + NOISE + "    def __init__(self, size): pass", "without arguments"),
    ],
)
def test_a_mistake_in_the_class_is_named(record_of, body, message):
    with pytest.raises(ValueError, match=message):
        record_of(body)
