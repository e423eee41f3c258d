"""Two processes run every case once, and the tests read what they returned."""

import pytest
import torch
from torch import distributed, nn

import limpet
from tests import reference
from tests.helpers import (
    ESTIMATORS,
    Net,
    assert_same,
    batches,
    coin,
    data,
    mlp,
    shake,
    trained_optimizer,
)
from tests.processes import in_two_processes

CUTS = {"uneven": 3, "first empty": 0, "second empty": 11}
RANDOM = ("subset", "sample")


def whole_task():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 5), nn.LayerNorm(5), nn.Tanh(), nn.Linear(5, 3)).double()
    x, y = data(11)
    return model, x, y, trained_optimizer(model, x, y)


def state(name, part, calibrate, group=None):
    model, x, y, optimizer = whole_task()
    penalty = limpet.Penalty(model, ESTIMATORS[name], strength=1.0, calibrate=calibrate)
    shard = batches(2, x[part], y[part]) if len(x[part]) else []
    penalty.consolidate(shard, optimizer=optimizer, group=group)
    return penalty.state_dict()


def routed_task():
    """Each shard uses a parameter that the other never meets."""
    torch.manual_seed(0)
    model = Net(lambda m, x: m.up(x) if x[0, 0] > 0 else m.down(x), up=mlp(4, 3), down=mlp(4, 3))
    x, y = data(5)
    x[:, 0] = torch.tensor([1, 1, 1, -1, -1])
    return model, x, y


def failure(call):
    try:
        call()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def failures(rank, group):
    def attempt(spoil, estimator=ESTIMATORS["exact"]):
        model, x, y, optimizer = whole_task()
        penalty = limpet.Penalty(model, estimator, strength=1.0)
        shard = spoil(model, optimizer, x, y)
        message = failure(lambda: penalty.consolidate(shard, optimizer=optimizer, group=group))
        return message, penalty.tasks

    def other_weights(model, optimizer, x, y):
        model[0].bias.data[0] += 1e-12 * rank
        return [(x, y)]

    def other_momentum(model, optimizer, x, y):
        optimizer.state[model[0].bias]["exp_avg"] += rank
        return [(x, y)]

    def sharded(model, optimizer, x, y):
        from torch.distributed.fsdp import FullyShardedDataParallel

        model[0] = FullyShardedDataParallel(model[0], device_id=torch.device("cpu"))
        return [(x, y)]

    return {
        "label": attempt(lambda m, o, x, y: [(x, y + 9 * rank)]),
        "late": attempt(lambda m, o, x, y: [(x, y), (x, y + 9 * rank)], ESTIMATORS["eigenvector"]),
        "no data": attempt(lambda m, o, x, y: []),
        "ignored": attempt(lambda m, o, x, y: [(x, y * 0 - 100)]),
        "weights": attempt(other_weights),
        "momentum": attempt(other_momentum, ESTIMATORS["momentum"]),
        "estimator": attempt(lambda m, o, x, y: [x], limpet.DiagonalFisher(max_examples=rank + 1)),
        "sharded": attempt(sharded),
    }


def drawn_examples(rank, group):
    """The coin's Fisher is x² / 4, so inputs of 2^k spell out in base 4 which were drawn."""
    x = 2.0 ** torch.arange(8, dtype=torch.float64)[:, None]
    shard, draws = [x[2:] if rank else x[:2]], []
    for seed in range(120):
        fisher = limpet.importance(
            coin(torch.float64),
            shard,
            limpet.DiagonalFisher(max_examples=2),
            generator=torch.Generator().manual_seed(seed),
            group=group,
        )
        code = round(float(fisher["weight"][0]) * 8)
        draws.append([code // 4**place % 4 for place in range(8)])
    return torch.tensor(draws)


def gradients_under_ddp(rank):
    """Each process consolidates its own half with no group, before the model is wrapped."""
    model, x, y, _ = whole_task()
    own, whole, lone = (limpet.Penalty(model, ESTIMATORS["exact"], strength=2.0) for _ in range(3))
    own.consolidate([x[:10].chunk(2)[rank]])
    whole.consolidate([x[:10]])
    if rank == 0:
        lone.consolidate([x])
    wrapped, found = nn.parallel.DistributedDataParallel(shake(model)), {}
    for name, penalty in {"own": own, "whole": whole}.items():
        model.zero_grad()
        nn.functional.cross_entropy(wrapped(x[rank::2]), y[rank::2]).backward()
        penalty.backward()
        found[name] = {key: p.grad.clone() for key, p in model.named_parameters()}
    own.precondition(0.01)
    found["preconditioned"] = {key: p.grad for key, p in model.named_parameters()}
    return found | {"lone": failure(lone.backward)}


def every_case(rank):
    group = distributed.group.WORLD
    results = {"failures": failures(rank, group)}  # first, for the group must outlive them
    for shards, cut in CUTS.items():
        part = slice(cut, None) if rank else slice(cut)
        for name in ESTIMATORS:
            for calibrate in (False, True):
                results[name, shards, calibrate] = state(name, part, calibrate, group)
    model, x, y = routed_task()
    part = slice(3, None) if rank else slice(3)
    results["routed"] = limpet.importance(model, [(x[part], y[part])], group=group)
    results["drawn"] = drawn_examples(rank, group)
    model, x, y, _ = whole_task()
    masked = [(x, y)] if rank else [(x, y * 0 - 100)]
    results["masked"] = limpet.importance(model, masked, group=group)
    results["batched"] = limpet.importance(
        model, [(x[4:], y[4:]) if rank else (x[:4], y[:4])], ESTIMATORS["batched"], group=group
    )
    results["ddp"] = gradients_under_ddp(rank)
    if rank == 0:  # it would hang if it spoke to the other
        results["alone"] = limpet.importance(model, [(x, y)])
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return in_two_processes(every_case, tmp_path_factory.mktemp("processes"))


def tensors(state):
    return {key: value for key, value in state.items() if key != "limpet"}


@pytest.mark.parametrize("shards", CUTS)
@pytest.mark.parametrize("calibrate", [False, True])
@pytest.mark.parametrize("name", ESTIMATORS)
def test_all_end_with_the_state_of_one_process(results, name, shards, calibrate):
    first, second = (result[name, shards, calibrate] for result in results)
    assert first["limpet"] == second["limpet"]
    assert f"{5 if name == 'subset' else 11} examples" in first["limpet"]
    torch.testing.assert_close(tensors(first), tensors(second), rtol=0, atol=0)
    if name not in RANDOM:
        assert_same(tensors(first), tensors(state(name, slice(None), calibrate)))


def test_shards_that_use_different_parameters(results):
    model, x, y = routed_task()
    for result in results:
        assert_same(result["routed"], reference.fisher(model, x, y))


def test_a_shard_whose_targets_are_all_ignored_counts_as_examples(results):
    halved = {name: values / 2 for name, values in results[0]["alone"].items()}
    assert_same(results[1]["masked"], halved)


def test_batched_forms_its_groups_within_each_shard(results):
    model, x, y, _ = whole_task()
    groups = [slice(0, 3), slice(3, 4), slice(4, 7), slice(7, 10), slice(10, 11)]
    expected = dict.fromkeys(results[0]["batched"], 0)
    for group in groups:
        model.zero_grad()
        nn.functional.cross_entropy(model(x[group]), y[group]).backward()
        for name, parameter in model.named_parameters():
            expected[name] = expected[name] + parameter.grad**2 / len(groups)
    assert_same(results[0]["batched"], expected)


def test_a_subset_is_uniform_over_uneven_shards(results):
    draws = results[0]["drawn"]
    assert draws.max() == 1
    assert (draws.sum(1) == 2).all()
    assert ((draws.sum(0) - 30).abs() < 16).all()  # 120 · 2/8, with a deviation of 4.7
    # Processes that shared a random stream would always draw the same place in their shards.
    assert (draws[:, 0] != draws[:, 2]).sum() > 25


@pytest.mark.parametrize(
    ("case", "first", "second"),
    [
        ("label", "Process 1 of the group failed, with ValueError", "ValueError"),
        ("late", "Process 1 of the group failed, with ValueError", "ValueError"),
        ("no data", "There is no data", "There is no data"),
        ("ignored", "Every target is ignored", "Every target is ignored"),
        ("weights", "differ in the parameter '0.bias'", "differ in the parameter '0.bias'"),
        ("momentum", "differ in the momentum of '0.bias'", "differ in the momentum"),
        ("estimator", "differ in the estimator", "differ in the estimator"),
        ("sharded", "is sharded (FSDP", "is sharded (FSDP"),
    ],
)
def test_a_failure_reaches_every_process_and_changes_no_penalty(results, case, first, second):
    for result, expected in zip(results, (first, second), strict=True):
        message, tasks = result["failures"][case]
        assert expected in message
        assert tasks == 0


def test_replicas_get_equal_gradients_without_a_group(results):
    first, second = (result["ddp"] for result in results)
    assert_same(first["own"], first["whole"])
    for name in ("own", "preconditioned"):
        torch.testing.assert_close(first[name], second[name], rtol=0, atol=0)
    assert all("differ in the number of tasks" in each["lone"] for each in (first, second))


def test_something_that_is_no_group():
    with pytest.raises(TypeError, match=r"torch\.distributed\.group\.WORLD"):
        limpet.importance(coin(), [torch.ones(1, 1)], group=True)
