"""The reference's answer on every model, without changing the model."""

import pytest
import torch
from torch import nn

import limpet
from limpet.gradients import diagonal_sums, engine
from tests import reference, zoo
from tests.helpers import TOLERANCE, assert_same, batches, shake, treatments

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:None of the inputs")


def build(name, dtype=torch.float64, examples=11):
    builder, kind = zoo.MODELS[name]
    model = shake(builder().to(dtype))
    x = zoo.inputs(kind, examples, dtype)
    with torch.no_grad():
        shape = model.eval()(x).shape
    return model.train(), x, torch.randint(shape[-1], shape[:-1])


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("name", zoo.MODELS)
def test_exact_fisher_is_the_references(name, dtype):
    model, x, y = build(name, dtype)
    expected = reference.fisher(model, x, y)
    for size in (1, 4, 11):
        actual = limpet.importance(model, batches(size, x, y), likelihood=limpet.Categorical(-1))
        assert_same(actual, expected, TOLERANCE[dtype])


# Scaling by frequency counts a group's tokens together, so its gradient is no sum over examples.
@pytest.mark.parametrize("name", sorted(zoo.MODELS.keys() - {"embedding by frequency"}))
def test_other_kinds_are_the_references(name):
    model, x, y = build(name)
    for estimator, expected in (
        (limpet.DiagonalFisher("empirical"), reference.fisher(model, x, y, "empirical")),
        (limpet.DiagonalFisher("batched", batch_size=3), reference.batched_fisher(model, x, y, 3)),
        (limpet.MemoryAware(), reference.memory_aware(model, x)),
    ):
        options = {"likelihood": limpet.Categorical(-1)}
        assert_same(limpet.importance(model, batches(4, x, y), estimator, **options), expected)


@pytest.mark.parametrize("name", zoo.MODELS)
def test_kronecker_factors_do_not_depend_on_the_batch_size(name):
    model, x, y = build(name)
    options = {"estimator": limpet.KroneckerFisher(), "likelihood": limpet.Categorical(-1)}
    whole = limpet.importance(model, [(x, y)], **options)
    assert_same(limpet.importance(model, batches(5, x, y), **options), whole)


@pytest.mark.parametrize("name", zoo.FAST)
def test_fast_rules_are_used_where_they_hold(name):
    model, x, y = build(name)
    how = treatments(model, batches(4, x, y), likelihood=limpet.Categorical(-1))
    assert {n: words for n, words in how.items() if "general path" in words} == {}


def test_one_odd_parameter_leaves_the_others_fast():
    model, x, y = build("custom function")
    how = treatments(model, [(x, y)])
    assert "general path" in how.pop("gain")
    assert all(words.startswith("fast rule") for words in how.values())


def test_describe_gives_the_reason_for_the_general_path():
    assert "Trilinear" in treatments(build("bilinear")[0], [torch.randn(4, 4).double()])["a.weight"]
    model, x, _ = build("sorted tokens")
    assert "one example" in treatments(model, [x])["a.weight"].split(": ")[1]


def test_routing_that_starts_out_in_order_is_checked_again():
    model, x, _ = build("sorted tokens")
    x[:8, :, 0] = torch.arange(32.0).view(8, 4) / 10  # the first two batches need no sorting
    x = torch.cat([x, torch.randn(5, 4, 4)])
    assert_same(limpet.importance(model, x.split(4)), reference.fisher(model, x, None))


def test_a_layer_that_the_first_batch_never_reaches_is_checked_later():
    def gated(m, x):
        shared = m.a(m.table[: x.shape[1]])
        return torch.where(x[:, :1, :1] > 0, shared * x, x)

    model = zoo.net(gated, a=zoo.linear(), table=torch.randn(4, 4)).double()
    x = torch.randn(12, 4, 4).double()
    x[:8, 0, 0], x[8:, 0, 0] = -1, 1
    assert_same(limpet.importance(model, x.split(4)), reference.fisher(model, x, None))


def test_a_hook_on_a_parameter_is_noticed():
    model, x, y = build("in-place")
    expected = reference.fisher(model, x, y)
    model.head.weight.register_hook(lambda gradient: 3 * gradient)
    expected["head.weight"] *= 9
    assert_same(limpet.importance(model, [(x, y)]), expected)


def test_sequences_of_changing_length():
    model, _, _ = build("time-major")
    loader = [torch.randn(4, length, 4).double() for length in (2, 4, 8, 4, 1)]
    expected = reference.mean((reference.fisher(model, x, None) for x in loader), len(loader))
    assert_same(limpet.importance(model, loader), expected)


@pytest.mark.parametrize("name", ["conv groups", "tied", "lstm", "position table"])
def test_the_answer_survives_a_small_memory_budget(name, monkeypatch):
    monkeypatch.setattr(engine, "CPU_BUDGET", 20_000)
    monkeypatch.setattr(diagonal_sums, "CPU_PIECE", 64)
    model, x, y = build(name)
    actual = limpet.importance(model, [(x, y)], likelihood=limpet.Categorical(-1))
    assert_same(actual, reference.fisher(model, x, y))


def test_more_passes_than_a_convolution_holds_back():
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.Flatten(), nn.Linear(12, 23)).double()
    x = torch.randn(3, 2, 4, 4).double()
    assert_same(limpet.importance(model, [x]), reference.fisher(model, x, None))


def test_a_large_batch_takes_few_forward_passes():
    model, x, y = build("encoder", examples=300)
    calls = []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    limpet.importance(model, [(x, y)])
    assert len(calls) <= 3


def test_batch_statistics_are_refused_by_name():
    model = zoo.stack(zoo.linear(), nn.BatchNorm1d(4, track_running_stats=False))
    with pytest.raises(ValueError, match=r"'body\.1'.*running statistics"):
        limpet.importance(model, [torch.randn(4, 4)])


@pytest.mark.parametrize(
    "model",
    [
        zoo.net(lambda m, x: m.a(x - x.mean(0)), a=zoo.linear()),
        zoo.net(lambda m, x: m.a(x + x.cumsum(0)), a=zoo.linear()),
    ],
)
def test_other_coupling_is_refused(model):
    with pytest.raises(ValueError, match="couples the examples"):
        limpet.importance(model, [torch.randn(4, 4, 4)])


def test_a_fresh_adapter_is_reported():
    model, x, y = build("lora")
    nn.init.zeros_(model.up.weight)
    with pytest.warns(UserWarning, match=r"'down\.weight'.*zero curvature.*LoRA"):
        actual = limpet.importance(model, batches(4, x, y))
    assert_same(actual, reference.fisher(model, x, y))
    assert not actual["down.weight"].any()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", sorted(zoo.MODELS.keys() - {"packed sequences"}))
def test_exact_fisher_on_cuda(name):
    model, x, y = build(name)
    expected = reference.fisher(model, x, y)
    actual = limpet.importance(model.cuda(), batches(4, x, y), likelihood=limpet.Categorical(-1))
    assert_same(actual, expected)
