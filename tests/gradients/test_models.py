"""The reference's answer on every model, without changing the model."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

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


def test_a_gradient_hook_does_not_change_the_fisher():
    model, x, y = build("in-place")
    expected = reference.fisher(model, x, y)
    model.head.weight.register_hook(lambda gradient: 3 * gradient)
    assert_same(limpet.importance(model, [(x, y)]), expected)


def test_sequences_of_changing_length():
    model, _, _ = build("time-major")
    loader = [torch.randn(4, length, 4).double() for length in (2, 4, 8, 4, 1)]
    expected = reference.mean((reference.fisher(model, x, None) for x in loader), len(loader))
    assert_same(limpet.importance(model, loader), expected)


@pytest.mark.parametrize("name", ["conv groups", "tied", "lstm", "position table"])
def test_the_answer_survives_a_small_memory_budget(name, monkeypatch):
    monkeypatch.setattr(engine, "CPU_BYTES", 20_000)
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
    assert len(calls) <= 4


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


def test_one_hot_dispatch_that_starts_out_in_order_is_checked_again():
    def dispatch(m, x):
        tokens = x.flatten(0, 1)
        expert = F.one_hot((tokens[:, 0] > 0).long(), 2).to(x)
        place = F.one_hot(((expert.cumsum(0) - 1) * expert).sum(1).long(), len(tokens)).to(x)
        routes = expert[:, :, None] * place[:, None]
        queues = torch.einsum("nep,nd->epd", routes, tokens)
        results = torch.stack([m.a(queues[0]), m.b(queues[1])])
        return torch.einsum("nep,epd->nd", routes, results).view(x.shape)

    model, x = (
        zoo.net(dispatch, a=zoo.linear(), b=zoo.linear()).double(),
        torch.randn(24, 2, 4).double(),
    )
    x[:16, :, 0].abs_()
    assert_same(limpet.importance(model, x.split(8)), reference.fisher(model, x, None))


@pytest.mark.parametrize("size", [2, 3, 6])
@pytest.mark.parametrize("look_up", [F.embedding, lambda i, t: F.one_hot(i, len(t)).to(t) @ t])
def test_a_computed_table_that_is_first_read_in_order(look_up, size):
    model = zoo.net(
        lambda m, ids: look_up(ids, m.a(m.table)), a=zoo.linear(), table=torch.randn(3, 4)
    )
    ids = torch.tensor([0, 1, 2, 0, 1, 2, 1, 1, 0, 2, 2, 2])
    expected = reference.fisher(model.double(), ids, None)
    assert_same(limpet.importance(model, ids.split(size)), expected)


@pytest.mark.parametrize("kind", ["exact", "batched"])
def test_a_model_that_writes_to_its_input(kind):
    def halve(m, x):
        x *= 0.5
        return m.a(x, x.sin())

    model = zoo.net(halve, a=nn.Bilinear(4, 4, 4)).double()
    x, y = torch.randn(9, 4).double(), torch.randint(3, (9,))
    kept = x.clone()
    actual = limpet.importance(model, [(x, y)], limpet.DiagonalFisher(kind))
    assert torch.equal(x, kept)
    exact = kind == "exact"
    assert_same(
        actual, reference.fisher(model, x, y) if exact else reference.batched_fisher(model, x, y, 9)
    )


def test_a_bare_squeeze():
    model, x, y = build("bilinear")
    actual = limpet.importance(
        model, batches(5, x, y), forward=lambda m, b: (m(b[0]).squeeze(), b[1].squeeze())
    )
    assert_same(actual, reference.fisher(model, x, y))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript():
    model = nn.Sequential(zoo.linear(), nn.Tanh(), nn.BatchNorm1d(4), nn.Linear(4, 3)).double()
    x = torch.randn(20, 4).double()
    assert_same(
        limpet.importance(torch.jit.script(model), x.split(5)), reference.fisher(model, x, None)
    )
