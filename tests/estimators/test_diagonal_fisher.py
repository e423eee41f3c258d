"""The five forms of the diagonal Fisher, against closed forms and the reference."""

import math

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import limpet
from limpet import DiagonalFisher
from tests import reference, zoo
from tests.helpers import ESTIMATORS, assert_same, batches, coin, data, mlp


def weights(model, loader, kind="exact", **options):
    return limpet.importance(model, loader, DiagonalFisher(kind), **options)["weight"].flatten()


@pytest.mark.parametrize(("kind", "right"), [("exact", 0.25), ("empirical", 0.25), ("batched", 0)])
def test_coin_with_both_labels(kind, right):
    assert weights(
        coin(), [(torch.ones(2, 1), torch.tensor([0, 1]))], kind
    ).tolist() == pytest.approx([right] * 2)


@pytest.mark.parametrize(
    ("kind", "right", "error"),
    [("exact", 0.16, 1e-5), ("empirical", 0.64, 4e-5), ("sample", 0.16, 0.005)],
)
def test_biased_coin_with_the_unlikely_label(kind, right, error):
    model = coin()
    model.weight.data = torch.tensor([[math.log(0.8)], [math.log(0.2)]])
    loader = [(torch.ones(40_000, 1), torch.ones(40_000, dtype=torch.long))]
    assert weights(model, loader, kind).tolist() == pytest.approx([right] * 2, abs=error)


@pytest.mark.parametrize(("kind", "right"), [("exact", 0.5), ("empirical", 0)])
def test_tokens_are_summed_before_squaring(kind, right):
    loader = [(torch.ones(1, 2, 1), torch.tensor([[0, 1]]))]
    actual = weights(coin(), loader, kind, likelihood=limpet.Categorical(-1))
    assert actual.tolist() == pytest.approx([right] * 2)


@pytest.mark.parametrize("name", sorted(ESTIMATORS.keys() - {"momentum"}))
def test_batch_size_and_container_do_not_matter(name):
    model, (x, y) = mlp(), data()

    def measure(loader):
        generator = torch.Generator().manual_seed(1)
        return limpet.importance(model, loader, ESTIMATORS[name], generator=generator)

    whole = measure([(x, y)])
    for size in (1, 3):
        assert_same(measure(batches(size, x, y)), whole)
        assert_same(measure(batches(size, x, y[:, None])), whole)
        assert_same(measure(DataLoader(TensorDataset(x, y), batch_size=size)), whole)
        if name != "eigenvector":
            assert_same(measure(iter(batches(size, x, y))), whole)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("size", [1, 2, 5, 7])
def test_batched_groups_are_cut_by_batch_size_alone(size, reduction):
    model, (x, y) = mlp(), data()
    estimator = DiagonalFisher("batched", batch_size=3, reduction=reduction)
    expected = reference.batched_fisher(model, x, y, 3, reduction)
    assert_same(limpet.importance(model, batches(size, x, y), estimator), expected)


@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli", "gaussian"])
def test_sample_tends_to_exact(likelihood):
    model, (x, _) = mlp(), data(4)
    options = {"likelihood": getattr(limpet, likelihood.title())()}
    actual = limpet.importance(model, [x.repeat(20_000, 1)], DiagonalFisher("sample"), **options)
    assert_same(actual, reference.fisher(model, x, None, likelihood=likelihood), 0.03)


def test_both_paths_see_the_same_sampled_label():
    model, x = zoo.MODELS["custom function"][0]().double(), torch.randn(2, 4).double()
    actual = reference.flatten(limpet.importance(model, [x], DiagonalFisher("sample")).values())
    labellings = torch.cartesian_prod(torch.arange(3), torch.arange(3))
    possible = [reference.fisher(model, x, y, "empirical") for y in labellings]
    assert any(torch.allclose(actual, reference.flatten(p.values())) for p in possible)


def test_a_subset_is_uniform_over_a_sorted_stream():
    """Example n lights input n alone, so the Fisher shows which examples were drawn."""
    model = nn.Linear(30, 1, bias=False)
    estimator, options = DiagonalFisher(max_examples=6), {"likelihood": limpet.Gaussian()}
    drawn = torch.zeros(30)
    for seed in range(200):
        generator = torch.Generator().manual_seed(seed)
        stream = iter(torch.eye(30).split(4))
        fisher = limpet.importance(model, stream, estimator, generator=generator, **options)
        chosen = (6 * fisher["weight"][0]).round()
        assert sorted(chosen.tolist()) == [0] * 24 + [1] * 6
        drawn += chosen
    assert (drawn - 40).abs().max() < 4 * math.sqrt(200 * 0.2 * 0.8)


def test_a_subset_larger_than_the_data_is_all_of_it():
    model, (x, y) = mlp(), data()
    actual = limpet.importance(model, batches(2, x, y), DiagonalFisher(max_examples=500))
    assert_same(actual, reference.fisher(model, x, y))


def test_exact_takes_one_backward_pass_fewer_than_classes():
    def passes(classes):
        model, calls = mlp(4, 5, classes), []

        def forward(model, x):
            outputs = model(x)
            if outputs.requires_grad:
                outputs.register_hook(calls.append)
            return outputs.clone(), None

        loader = [torch.randn(50, 4).double()]
        limpet.importance(model, loader * 2, forward=forward)
        before = len(calls)
        limpet.importance(model, loader * 3, forward=forward)
        return len(calls) - 2 * before

    assert (passes(2), passes(10)) == (1, 9)


@pytest.mark.parametrize("kind", ["exact", "empirical"])
@pytest.mark.parametrize("margin", [10, 17, 25])
def test_a_confident_float32_model(kind, margin):
    model, (x, _) = mlp(dtype=torch.float32), data(dtype=torch.float32)
    model[-1].bias.data[1] += margin
    y = torch.ones(7, dtype=torch.long)
    expected = reference.fisher(model, x, y, kind)
    assert_same(limpet.importance(model, [(x, y)], DiagonalFisher(kind)), expected, 1e-4)


@pytest.mark.parametrize("kind", ["exact", "sample", "empirical", "batched"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_sums_in_float32(kind, dtype):
    loader = [(torch.full((1, 1), 1e-4, dtype=dtype), torch.tensor([0]))]
    actual = weights(coin(dtype), loader, kind)
    assert actual.dtype == torch.float32
    assert actual.tolist() == pytest.approx([2.5e-9] * 2, rel=0.01, abs=0)


@pytest.mark.parametrize("name", ["encoder", "conv groups", "tied", "batch norm 2d", "bilinear"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_models(name, dtype):
    builder, kind = zoo.MODELS[name]
    model, x = builder().to(dtype), zoo.inputs(kind, 9, dtype)
    actual = limpet.importance(model, x.split(4), likelihood=limpet.Categorical(-1))
    expected = reference.fisher(model, x, None)
    assert_same(
        {"all": reference.flatten(actual.values())},
        {"all": reference.flatten(expected.values())},
        0.03,
    )


def test_a_confident_float16_model_does_not_underflow():
    model = coin(torch.float16)
    model.weight.data[0] = 20
    actual = weights(model, [(torch.ones(2, 1).half(), torch.tensor([0, 0]))], "empirical")
    assert actual.tolist() == pytest.approx([math.exp(-40)] * 2, rel=0.01, abs=0)


def test_autocast_outside_is_ignored_and_inside_is_followed():
    model, (x, y) = mlp(dtype=torch.float32), data(dtype=torch.float32)
    expected = reference.fisher(model, x, y)
    with torch.autocast("cpu"):
        assert_same(limpet.importance(model, [(x, y)]), expected, 1e-4)
    forward = torch.autocast("cpu")(lambda model, batch: (model(batch[0]), batch[1]))
    assert_same(limpet.importance(model, [(x, y)], forward=forward), expected, 0.05)


def test_named_parameters_may_be_frozen():
    model, (x, y) = mlp(), data()
    expected = reference.fisher(model, x, y)["0.weight"]
    model.requires_grad_(False)
    assert_same(limpet.importance(model, [x], parameters=["0.weight"]), {"0.weight": expected})
    assert not any(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize(
    "make",
    [
        lambda: DiagonalFisher("exactly"),
        lambda: DiagonalFisher(max_examples=0),
        lambda: DiagonalFisher(max_examples=2.5),
        lambda: DiagonalFisher("batched", batch_size=-1),
        lambda: DiagonalFisher("batched", reduction="max"),
        lambda: limpet.KroneckerFisher("batched"),
        lambda: limpet.HessianFree("gradient"),
        lambda: limpet.HessianFree(tolerance=0),
        lambda: limpet.MemoryAware(max_examples=-3),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises((ValueError, TypeError), match="must be"):
        make()


@pytest.mark.parametrize("kind", ["empirical", "batched"])
def test_float16_between_float32_ends_does_not_underflow(kind):
    model = coin()
    model.weight.data[0] = 20
    forward = torch.autocast("cpu", torch.float16)(lambda m, batch: (m(batch[0]).float(), batch[1]))
    actual = weights(model, [(torch.ones(2, 1), torch.tensor([0, 0]))], kind, forward=forward)
    assert actual.tolist() == pytest.approx([math.exp(-40)] * 2, rel=0.01, abs=0)
