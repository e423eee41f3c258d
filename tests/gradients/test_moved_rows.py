"""Rows whose owner the data decides: what held on one batch says nothing of the next."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import limpet
from tests import reference, zoo
from tests.data.test_huggingface import SMALL, padded, unpadded_fisher
from tests.helpers import Net, assert_same, shake, treatments


def owners(lengths):
    return torch.arange(len(lengths)).repeat_interleave(lengths)


def by_sparse_product(rows, lengths):
    return F.one_hot(owners(lengths)).T.to(rows).to_sparse() @ rows


def by_bag(rows, lengths):
    return F.embedding_bag(torch.arange(len(rows)), rows, lengths.cumsum(0) - lengths, mode="sum")


POOLS = {
    "segments": lambda rows, lengths: torch.segment_reduce(rows, "sum", lengths=lengths),
    "sparse product": by_sparse_product,
    "bag": by_bag,
    "index_add": lambda rows, n: rows.new_zeros(len(n), 4).index_add(0, owners(n), rows),
    "split": lambda rows, n: torch.stack([part.sum(0) for part in rows.split(n.tolist())]),
}


@pytest.mark.parametrize("pool", POOLS)
def test_ragged_pooling_whose_lengths_start_out_equal(pool):
    def ragged(m, x):
        present = x[..., 0] != 0
        return POOLS[pool](m.a(x[present]).tanh(), present.sum(1))

    model = zoo.net(ragged, a=zoo.linear()).double()
    # Every batch has eight rows, so no shape tells of the change.
    lengths = torch.tensor([2] * 8 + [1, 3, 3, 1, 2, 1, 2, 3])
    x = torch.randn(16, 3, 4).double() * (torch.arange(3) < lengths[:, None])[..., None]
    assert_same(limpet.importance(model, x.split(4)), reference.fisher(model, x, None))


@pytest.mark.parametrize("examples", [1, 2, 5])
@pytest.mark.parametrize("pixels", [(2, 3), (1, 3), (1, 1)])
def test_batch_norm_below_a_transpose(examples, pixels):
    """Plain autograd is wrong here on one example, so the twin does without the kernel."""

    mix = torch.randn(3, 4).double()

    def tokens(m, x):
        return m.norm(m.a(x)).flatten(2).transpose(1, 2) @ mix

    model = shake(Net(tokens, a=nn.Conv2d(2, 3, 1), norm=nn.BatchNorm2d(3, eps=1e-12))).double()
    scale, shift = (p.detach()[:, None, None] for p in model.norm.parameters())
    twin = Net(tokens, a=model.a, norm=lambda h: h * scale + shift)
    x = torch.randn(examples, 2, *pixels).double()
    found = limpet.importance(model, [x], likelihood=limpet.Gaussian())
    expected = reference.fisher(twin, x, None, likelihood="gaussian")
    assert_same({name: found[name] for name in expected}, expected)


def test_global_pooling_of_channels_last_is_not_probed_on_every_batch():
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten()).double()
    x, passes = torch.randn(40, 2, 3, 3).double(), []
    expected = reference.fisher(model.to(memory_format=torch.channels_last), x, None)

    def count_passes(_, __, outputs):
        if outputs.requires_grad:
            outputs.register_hook(lambda _: passes.append(1))

    model.register_forward_hook(count_passes)
    assert_same(limpet.importance(model, x.split(2)), expected)
    assert len(passes) < 20 * 2 + 10  # two for each batch's three classes


def test_strides_that_transpose_a_mean():
    def turned(m, x):
        means = m.a(x).mean(1)
        return means.as_strided(means.shape, (1, len(means))).as_strided(means.shape, (4, 1))

    model, x = zoo.net(turned, a=zoo.linear()).double(), torch.randn(12, 3, 4).double()
    assert_same(limpet.importance(model, x.split(4)), reference.fisher(model, x, None))


@pytest.mark.parametrize("experts", ["eager", "grouped_mm"])
def test_fused_experts_get_fast_rules(experts):
    sizes = SMALL | {"hidden_size": 8, "intermediate_size": 8, "num_key_value_heads": 1}
    config = transformers.MixtralConfig(**sizes, num_local_experts=4, use_cache=False)
    model = shake(transformers.MixtralForCausalLM(config))
    loader = [padded(), padded([2, 5, 3])]
    model.set_experts_implementation("eager")
    each = [unpadded_fisher(model, b, b["input_ids"], "exact", causal=True) for b in loader]
    expected = {name: (5 * each[0][name] + 3 * each[1][name]) / 8 for name in each[0]}
    model.set_experts_implementation(experts)
    assert_same(limpet.importance(model, loader), expected, 1e-4)
    assert all(words.startswith("fast rule") for words in treatments(model, loader).values())
