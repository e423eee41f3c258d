"""Seeded random compositions of awkward parts, with sizes that coincide on purpose."""

import random

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

import limpet
from tests import reference
from tests.helpers import Net, assert_same, batches, shake
from tests.zoo import with_statistics


def parts(size, shared):
    """Modules from (examples, size, size) to the same shape."""

    def linear():
        return shared if random.random() < 0.3 else nn.Linear(size, size)

    def around(function):
        return lambda: Net(function, a=linear())

    return [
        linear,
        lambda: nn.Sequential(linear(), nn.LeakyReLU(0.3, inplace=True)),
        lambda: nn.LayerNorm(random.choice([size, (size, size)])),
        lambda: nn.RMSNorm(size, eps=0.1),
        lambda: nn.GroupNorm(1, size),
        lambda: with_statistics(nn.BatchNorm1d(size)),
        lambda: nn.Conv1d(size, size, 3, padding=1, groups=random.choice([1, size])),
        lambda: nn.ConvTranspose1d(size, size, 3, padding=1),
        lambda: weight_norm(nn.Linear(size, size)),
        lambda: Net(lambda m, x: m.a(x)[0], a=nn.GRU(size, size, batch_first=True)),
        lambda: Net(
            lambda m, x: m.a(x, x, x)[0], a=nn.MultiheadAttention(size, 1, batch_first=True)
        ),
        lambda: Net(lambda m, x: x + m.a(torch.arange(size)), a=nn.Embedding(size, size)),
        lambda: Net(lambda m, x: x * m.a(m.table), a=linear(), table=torch.randn(size, size)),
        lambda: Net(lambda m, x: m.table @ x, table=torch.randn(size, size)),
        around(lambda m, x: x + m.a(x).tanh()),
        around(lambda m, x: m.a(x.transpose(0, 1)).transpose(0, 1)),
        around(
            lambda m, x: (
                m.a(x.transpose(0, 1).reshape(-1, size)).view(size, -1, size).transpose(0, 1)
            )
        ),
        around(lambda m, x: m.a(x.roll(1, 0)).roll(-1, 0)),
        around(lambda m, x: x + m.a(x.mean(1))[:, None]),
        around(lambda m, x: x @ m.a.weight + m.a.bias[:, None]),
        around(lambda m, x: checkpoint(m.a, x, use_reentrant=False)),
        around(lambda m, x: torch.stack([m.a(v) if v.sum() > 0 else v for v in x])),
    ]


@pytest.mark.parametrize("seed", range(60))
def test_a_random_model_agrees_with_the_reference(seed):
    random.seed(seed)
    torch.manual_seed(seed)
    size = random.choice([2, 3, 4])
    builders = random.choices(parts(size, nn.Linear(size, size)), k=random.randint(2, 4))
    layers = [layer for build in builders for layer in (build(), nn.Softsign())]
    head = nn.Sequential(nn.Flatten(), nn.Linear(size * size, size))
    model = shake(nn.Sequential(*layers, head).double())
    x, y = torch.randn(3 * size + 1, size, size).double(), torch.randint(size, (3 * size + 1,))
    kind = random.choice(["exact", "empirical"])
    loader = batches(random.choice([size, size, 2 * size, size + 3]), x, y)
    actual = limpet.importance(model, loader, limpet.DiagonalFisher(kind))
    assert_same(actual, reference.fisher(model, x, y, kind))
