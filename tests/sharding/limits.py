"""`DriftLimit`'s pull-back, alike on a sharded model and a plain one."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import limpet
from limpet.distributed import gathering
from limpet.errors import PulledBackWarning, UnsupportedError
from tests.helpers import data
from tests.sharding.cases import network, weights


def _descend(world, model, x, y):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(model(world.even(x)), world.even(y)).backward()
        optimizer.step()


def projected(world, room):
    model, old, (x, y) = network(), data(48)[0].split(4), data(12)
    world.spread(model, model.blocks)
    # Only the first process's new examples count.
    limit = limpet.DriftLimit(model, {"old": old}, 0.05, new=[x + 2 + world.rank])
    _descend(world, model, x + 2, y)
    model(x)  # after which the root's parameters look whole
    with (
        mock.patch.object(gathering, "free_memory", return_value=room),
        pytest.warns(PulledBackWarning, match="by projection"),
    ):
        drift = limit.finish().drift
    return {"drift": drift, "weights": weights(model)}


def grown(world, sharded_first):
    """Four classes become seven, so the old rows move from one process to another."""
    model, old, head = network(classes=4), data(48)[0].split(4), nn.Linear(5, 7).double()
    first = weights(model)
    head.weight.data[:4], head.bias.data[:4] = first["head.weight"], first["head.bias"]
    if sharded_first:
        for unit in (model.first, *model.blocks, model.head):
            world.spread(unit)
    limit = limpet.DriftLimit(model, {"old": old}, 0.01, group=torch.distributed.group.WORLD)
    model.head = world.spread(head) if sharded_first else head
    if not sharded_first:
        world.spread(model, model.blocks)
    _descend(world, model, data(12)[0], torch.full((12,), 6))
    with pytest.warns(PulledBackWarning, match="back to where they began"):
        drift = limit.finish().drift
    state = limit.state_dict()
    torch.testing.assert_close({name: state[f"anchor/0/{name}"] for name in first}, first)
    limit.load_state_dict(state)
    assert limit.report().drift == pytest.approx(drift)
    if world.size > 1:
        with pytest.raises(UnsupportedError, match="has grown"):
            limpet.DriftLimit(model, {"old": old}, 0.01).load_state_dict(state)
    return {"drift": drift, "weights": weights(model)}


QUICK_LIMITS = {
    "limit, projected": partial(projected, room=2**30),
    "limit, a sharded head grows": partial(grown, sharded_first=True),
}
LIMITS = QUICK_LIMITS | {
    "limit, projected by units": partial(projected, room=0),
    "limit, a head grows and is sharded": partial(grown, sharded_first=False),
}
