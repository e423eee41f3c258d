from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import cross_entropy

import limpet
from limpet.errors import DegenerateError
from limpet.lab import resolve
from limpet.lab.benchmarks.examples import Examples
from limpet.lab.benchmarks.heads import mean_loss
from limpet.lab.benchmarks.tasks import Task
from limpet.lab.methods.experience import Experience
from limpet.lab.networks.built_in import mlp, reduced_resnet18
from limpet.lab.training.learner import Learner
from limpet.lab.training.optimizers import OPTIMIZERS, SCHEDULES

STEPS = 6


@pytest.fixture
def model():
    torch.manual_seed(0)
    return mlp(4, [5], 3).double()


def two_tasks():
    return [(torch.randn(16, 4).double(), torch.randint(3, (16,))) for _ in range(2)]


def experience(learner, data):
    """Every step takes all of the data."""
    task = Task(*[Examples(*data)] * 3, classes=(0, 1, 2), outputs=slice(0, 3))
    settings = replace(learner.methods[0].settings, steps=STEPS, epochs=None)
    so_far = [task] * (learner.penalty.tasks + 1)
    return Experience(
        so_far, settings, torch.Generator(), lambda: None, task_known=False, replays=False
    )


def learn(learner, data):
    task = experience(learner, data)
    for step, batch in enumerate(learner.start_task(task)):
        learner.step(task, batch, step)
    learner.end_task(task)
    learner.consolidate(experience(learner, data))


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def test_the_direction_has_its_own_decay_and_leaves_adams_steps_alone():
    weights = [torch.zeros(1), torch.zeros(1)]
    own, plain = (
        OPTIMIZERS["adam"](
            [weight], resolve("permuted-digits", "hf-momentum", direction_decay=decay)
        )
        for weight, decay in zip(weights, (0.75, None), strict=True)
    )
    for gradient in (16.0, -4.0):
        for optimizer, weight in zip((own, plain), weights, strict=True):
            weight.grad = torch.tensor([gradient])
            optimizer.step(0.1)
    assert own.as_torch().state[weights[0]]["exp_avg"] == 0.75 * 0.25 * 16 - 0.25 * 4
    assert weights[0] == weights[1] != 0
    with pytest.raises(ValueError, match="direction_decay is for Adam"):
        resolve("permuted-digits", "hf-momentum", direction_decay=0.5, optimizer="sgd")


@pytest.mark.parametrize("restart", [True, False])
@pytest.mark.parametrize("name", ["adam", "sgd"])
def test_training_equals_an_ordinary_loop(model, tuned, name, restart):
    choices = {"rate": 0.05, "momentum": 0.5, "weight_decay": 0.01, "label_smoothing": 0.1}
    choices |= {"optimizer": name, "restart_optimizer": restart, "schedule": "linear"}
    twin = deepcopy(model)
    learner = Learner(model, resolve("permuted-digits", "hf-momentum", strength=3, **choices))
    penalty = limpet.Penalty(twin, limpet.HessianFree("momentum"), strength=3)
    optimizer = (
        torch.optim.Adam(twin.parameters(), betas=(0.5, 0.999), weight_decay=0.01)
        if name == "adam"
        else torch.optim.SGD(twin.parameters(), momentum=0.5, weight_decay=0.01)
    )
    for inputs, labels in two_tasks():
        learn(learner, (inputs, labels))
        if restart:
            optimizer.state.clear()
        for step in range(STEPS):
            optimizer.param_groups[0]["lr"] = 0.05 * (1 - step / STEPS)
            optimizer.zero_grad()
            (cross_entropy(twin(inputs), labels, label_smoothing=0.1) + penalty()).backward()
            optimizer.step()
        penalty.consolidate([(inputs, labels)], optimizer=optimizer)
    torch.testing.assert_close(flat(model.parameters()), flat(twin.parameters()))


def test_preconditioned_training_equals_an_ordinary_loop(model, tuned):
    choices = {"rate": 0.3, "first_rate": 0.1, "clip_norm": 0.05, "damping": (0.1, 0.02)}
    twin = deepcopy(model)
    learner = Learner(
        model, resolve("permuted-digits", "kronecker-preconditioned", hidden=5, **choices)
    )
    penalty = limpet.Penalty(twin, limpet.KroneckerFisher(merge=True), strength=0)
    for rate, (inputs, labels) in zip((0.1, 0.3), two_tasks(), strict=True):
        learn(learner, (inputs, labels))
        optimizer = torch.optim.SGD(twin.parameters(), momentum=0.9)
        for step in range(STEPS):
            optimizer.param_groups[0]["lr"] = rate * (1 - step / STEPS)
            optimizer.zero_grad()
            cross_entropy(twin(inputs), labels, label_smoothing=0.1).backward()
            penalty.precondition([0.1, 0.02])
            torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.05)
            optimizer.step()
        penalty.consolidate([(inputs, labels)])
    torch.testing.assert_close(flat(model.parameters()), flat(twin.parameters()))


def test_sgd_without_momentum_follows_the_gradient():
    weight = torch.ones(2, requires_grad=True)
    weight.grad = torch.tensor([1.0, -2.0])
    OPTIMIZERS["sgd"]([weight], resolve("permuted-digits", "none", momentum=0)).step(0.5)
    assert (weight.tolist(), weight.grad) == ([0.5, 2.0], None)


def test_synaptic_intelligence_follows_its_formula(model, tuned):
    rate, strength, damping = 0.5, 0.3, 0.01
    choices = {"optimizer": "sgd", "momentum": 0.9, "rate": rate, "si_damping": damping}
    choices["weight_decay"] = 0.1  # moves some weights uphill, so that the clamp matters
    twin = deepcopy(model)
    learner = Learner(model, resolve("permuted-digits", "si", strength=strength, **choices))
    weights = flat(twin.parameters())
    importance, clamped = torch.zeros_like(weights), False
    for inputs, labels in two_tasks():
        learn(learner, (inputs, labels))
        start, integral, velocity = weights, 0, 0
        for _ in range(STEPS):
            torch.nn.utils.vector_to_parameters(weights, twin.parameters())
            loss = cross_entropy(twin(inputs), labels)
            gradient = flat(torch.autograd.grad(loss, list(twin.parameters())))
            pull = strength * importance * (weights - start) + 0.1 * weights
            velocity = 0.9 * velocity + gradient + pull
            weights = weights - rate * velocity
            integral = integral + gradient * rate * velocity
        clamped |= bool((integral < 0).any())
        importance = importance + integral.clamp(min=0) / ((weights - start) ** 2 + damping)
        found = learner.penalty.importance()
        torch.testing.assert_close(flat(found[n] for n, _ in model.named_parameters()), importance)
    assert clamped


@pytest.mark.parametrize(("method", "weight"), [("ewc-exact", 1e308), ("hf-momentum", 0.0)])
def test_a_network_that_overflows_or_stands_still_has_diverged(model, method, weight):
    learner = Learner(model, resolve("permuted-digits", method))
    for parameter in model.parameters():
        parameter.data.fill_(weight)
    with pytest.raises(DegenerateError):
        learner.consolidate(experience(learner, two_tasks()[0]))


def test_each_example_is_judged_by_its_own_head():
    outputs, labels = torch.randn(3, 5), torch.tensor([1, 4, 2])
    expected = [
        cross_entropy(logits, torch.tensor(label), label_smoothing=0.1)
        for logits, label in ((outputs[0, :2], 1), (outputs[1, 2:], 2), (outputs[2, 2:], 0))
    ]
    found = mean_loss(outputs, labels, [slice(0, 2), slice(2, 5)], 0.1)
    torch.testing.assert_close(found, sum(expected) / 3)


def test_cosine_schedule():
    assert [SCHEDULES["cosine"](done) for done in (0, 1 / 3, 1)] == pytest.approx([1, 0.75, 0])


def test_the_reduced_resnet_has_its_known_size_and_runs_channels_last():
    network = reduced_resnet18()
    assert sum(parameter.numel() for parameter in network.parameters()) == 1_094_750
    features = network[:-3](torch.randn(2, 3, 32, 32))
    assert features.shape == (2, 160, 4, 4)
    assert features.is_contiguous(memory_format=torch.channels_last)
    assert features.min() < 0  # no ReLU before the pooling


def test_training_in_bfloat16_equals_a_loop_under_autocast(model, tuned):
    model, (inputs, labels) = model.float(), two_tasks()[0]
    twin, inputs = deepcopy(model), inputs.float()
    settings = resolve("permuted-digits", "l2", optimizer="sgd", rate=0.5, bfloat16=True)
    learn(Learner(model, settings), (inputs, labels))
    optimizer = torch.optim.SGD(twin.parameters(), 0.5, momentum=0.9)
    for _ in range(STEPS):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            outputs = twin(inputs)
        cross_entropy(outputs.float(), labels).backward()
        optimizer.step()
    torch.testing.assert_close(flat(model.parameters()), flat(twin.parameters()))
