"""`DriftLimit` in a hand-written loop on two processes, from one launch."""

import pytest
import torch
from torch import distributed
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import limpet
from tests.helpers import mlp, shake
from tests.sharding.world import finished, launch

LIMIT = 0.05


def network():
    torch.manual_seed(0)
    return shake(mlp(6, 16, 3, dtype=torch.float32))


def points(count, seed=1):
    return torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))


def unlike_batches(world):
    """Under DDP without `group=`, each process has its own shard, batch size and planned steps."""
    model, size = DistributedDataParallel(network()), 8 + 12 * world.rank
    old, new = points(512, world.rank).split(size), points(size, 2 + world.rank) + 2
    limit = limpet.DriftLimit(model, {"old": list(old)}, LIMIT, steps=20 + 30 * world.rank)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(20):
        optimizer.zero_grad()
        F.cross_entropy(model(new), new[:, :3].argmax(1)).backward()
        limit.backward()
        optimizer.step()
        limit.step()
    assert limit.budgets["old"].multiplier
    limit.finish()
    return model.module.state_dict()


def loader_that_waits_for_all(world):
    class Synchronising(DataLoader):
        def __iter__(self):
            distributed.broadcast(torch.zeros(7), 0)
            return super().__iter__()

    old = Synchronising(points(64), 8)
    limit = limpet.DriftLimit(model := network(), {"old": old}, group=distributed.group.WORLD)
    shake(model, 0.01)
    return limit.report().drift


def sharded_and_over_the_limit_at_first(world):
    """Only steps of distillation can bring it within the limit."""
    model = network()
    model[-1].bias.requires_grad_(False)
    limit = limpet.DriftLimit(world.spread(model), {"old": list(points(512).split(16))}, LIMIT)
    if world.rank == 0:
        model[-1].bias.to_local()[0] += 1.5
    assert limit.report().drift > 2 * LIMIT
    assert limit.finish() is limit.report()
    return dict(model.state_dict())


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    cases = [unlike_batches, loader_that_waits_for_all, sharded_and_over_the_limit_at_first]
    return launch(2, {case.__name__: case for case in cases}, tmp_path_factory.mktemp("limit"))


@pytest.mark.parametrize("name", ["unlike_batches", "sharded_and_over_the_limit_at_first"])
def test_the_processes_end_with_one_model_within_the_limit(results, name):
    first, second = finished(results[name])
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    (model := network()).load_state_dict(first)
    then, now = (each(points(4000, 9)).log_softmax(1) for each in (network(), model))
    assert 0 < (then.exp() * (then - now)).sum(1).mean() < 1.3 * LIMIT


def test_every_process_reads_a_loader_that_waits_for_all(results):
    first, second = finished(results["loader_that_waits_for_all"])
    assert first == second > 0
