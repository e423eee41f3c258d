"""Avalanche needs torchvision, so `make test-avalanche` runs these in an environment of its own."""

import copy

import pytest
import torch
from torch import nn

import limpet
from tests.helpers import ESTIMATORS, assert_same, data, mlp
from tests.integrations.by_hand import optimizer_of, weights
from tests.pages import run_page

pytest.importorskip("avalanche")

from avalanche.benchmarks import nc_benchmark
from avalanche.models import IncrementalClassifier, MultiHeadClassifier, MultiTaskModule
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin, EWCPlugin

from limpet.integrations.avalanche import PenaltyPlugin

BATCH, LAMBDA = 4, 5.0


class Heads(MultiTaskModule):
    def __init__(self):
        super().__init__()
        self.body, self.heads = mlp(4, 5, dtype=torch.float32), MultiHeadClassifier(5)

    def forward(self, x, task_labels):
        return self.heads(self.body(x).tanh(), task_labels)


MODELS = {
    "one head": lambda: mlp(4, 5, 6, dtype=torch.float32),
    "growing head": lambda: nn.Sequential(nn.Linear(4, 5), nn.Tanh(), IncrementalClassifier(5)),
    "a head a task": Heads,
}


def train(model, plugin):
    torch.manual_seed(1)
    examples = torch.utils.data.TensorDataset(
        data(30, dtype=torch.float32)[0], torch.arange(30) % 6
    )
    examples.targets = examples.tensors[1].tolist()
    heads = isinstance(model, Heads)
    benchmark = nc_benchmark(
        examples, examples, 3, heads, shuffle=False, class_ids_from_zero_in_each_exp=heads
    )
    strategy = Naive(
        model=model,
        optimizer=optimizer_of(model),
        train_mb_size=BATCH,
        train_epochs=2,
        plugins=[] if plugin is None else [plugin],
        evaluator=EvaluationPlugin(loggers=[]),
    )
    for experience in benchmark.train_stream:
        torch.manual_seed(2)  # new heads start alike, though EWCPlugin draws from the stream
        strategy.train(experience, shuffle=False)
    return strategy


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("decay", [None, 0.5], ids=["separate", "online"])
def test_the_batched_form_is_avalanches_own_ewc(kind, decay):
    ours = MODELS[kind]()
    theirs = copy.deepcopy(ours)
    penalty = limpet.Penalty(
        ours,
        limpet.DiagonalFisher("batched", batch_size=BATCH),
        strength=2 * LAMBDA,
        anchors="latest" if decay else "each",
        decay=decay or 1.0,
    )
    ewc = EWCPlugin(LAMBDA, "online" if decay else "separate", decay)
    strategy = train(ours, PenaltyPlugin(penalty))
    train(theirs, ewc)
    torch.testing.assert_close(weights(ours), weights(theirs))

    expected = {name: torch.zeros_like(p) for name, p in theirs.named_parameters()}
    for importances in [ewc.importances[2]] if decay else ewc.importances.values():
        for name, importance in importances.items():
            expected[name] += importance.expand(expected[name].shape)
    assert_same(penalty.importance(), expected, 1e-4)
    logged = strategy.evaluator.get_all_metrics()["Penalty"][1]
    assert logged[:2] == [0, 0]
    assert min(logged[2:]) > 0


def test_strength_zero_equals_plain_training():
    ours = MODELS["one head"]()
    plain = copy.deepcopy(ours)
    train(ours, PenaltyPlugin(limpet.Penalty(ours, limpet.DiagonalFisher(), strength=0.0)))
    train(plain, None)
    torch.testing.assert_close(weights(ours), weights(plain), rtol=0, atol=0)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("name", ESTIMATORS)
def test_any_estimator(name, kind):
    model = MODELS[kind]()
    penalty = limpet.Penalty(model, ESTIMATORS[name], strength=0.1)
    strategy = train(model, PenaltyPlugin(penalty))
    assert penalty.tasks == 3
    assert strategy.evaluator.get_last_metrics()["Penalty"] > 0


def test_the_code_in_the_docs():
    names = {"model": mlp(), "train_mb_size": BATCH, "ewc_lambda": LAMBDA}
    plugin = run_page("docs/other-libraries.md", names)["plugin"]
    assert plugin.penalty.strength == 2 * LAMBDA
