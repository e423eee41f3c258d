import pytest
import torch

from limpet.lab import resolve
from limpet.lab.benchmarks.examples import Examples
from limpet.lab.benchmarks.tasks import Task
from limpet.lab.methods.experience import Experience
from limpet.lab.networks.built_in import mlp
from limpet.lab.training.learner import Learner


@pytest.fixture
def course(tuned):
    """Makes a learner and its tasks, of two classes each. Inputs are numbered."""

    def make(method, sizes, *, task_known=True, **choices):
        torch.manual_seed(0)
        model, tasks = mlp(3, [5], 2 * len(sizes)).double(), []
        for index, size in enumerate(sizes):
            inputs = torch.randn(size, 3).double()
            inputs[:, 0] = (sum(sizes[:index]) + torch.arange(size)) / 16
            examples = Examples(inputs, 2 * index + torch.arange(size) % 2)
            tasks.append(Task(*[examples] * 3, (0, 1), slice(2 * index, 2 * index + 2)))
        settings = resolve("split-mnist", method, tasks=len(sizes), **{"steps": 2, **choices})
        learner = Learner(model, settings)
        how = {"task_known": task_known, "replays": learner.replays}
        return learner, [
            Experience(tasks[: index + 1], settings, torch.Generator(), lambda: None, **how)
            for index in range(len(tasks))
        ]

    return make
