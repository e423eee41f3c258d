"""What the outputs mean: values, shapes, masks, and outputs that are not what they should be."""

import math
import warnings
from dataclasses import replace

import pytest
import torch
from torch import nn

import limpet
from limpet import Bernoulli, Categorical, DiagonalFisher, Gaussian
from limpet.extend import Prediction
from tests import reference
from tests.helpers import Net, assert_same, batches, coin, data, mlp, shake


def zero_linear(outputs):
    model = nn.Linear(1, outputs, bias=False)
    nn.init.zeros_(model.weight)
    return model


@pytest.mark.parametrize(("kind", "error"), [("exact", 0), ("empirical", 0), ("sample", 0.15)])
def test_gaussian_closed_form(kind, error):
    loader = [(torch.full((20_000, 1), 2.0), torch.ones(20_000, 3))]
    actual = limpet.importance(zero_linear(3), loader, DiagonalFisher(kind), likelihood=Gaussian())
    assert actual["weight"].flatten().tolist() == pytest.approx([4] * 3, abs=error)


def test_a_single_logit_is_bernoulli_and_not_categorical():
    loader = [torch.full((1, 1), 2.0)]
    actual = limpet.importance(zero_linear(1), loader, likelihood=Bernoulli())
    assert actual["weight"].item() == pytest.approx(1)
    with pytest.raises(ValueError, match=r"single logit.*Bernoulli"):
        limpet.importance(zero_linear(1), loader)


@pytest.mark.parametrize("likelihood", ["bernoulli", "gaussian"])
@pytest.mark.parametrize("shape", [(), (2,)])
def test_every_kind_agrees_with_the_reference(likelihood, shape):
    model, x, y = mlp(), torch.randn(7, *shape, 4).double(), torch.rand(7, *shape, 3).round()
    options = {"likelihood": getattr(limpet, likelihood.title())()}
    for kind in ("exact", "empirical"):
        actual = limpet.importance(model, batches(4, x, y), DiagonalFisher(kind), **options)
        assert_same(actual, reference.fisher(model, x, y, kind, likelihood))
    estimator = DiagonalFisher("batched", batch_size=3)
    actual = limpet.importance(model, batches(4, x, y), estimator, **options)
    assert_same(actual, reference.batched_fisher(model, x, y, 3, likelihood=likelihood))


def test_a_column_of_outputs_never_broadcasts_against_a_row_of_targets():
    model, x, y = mlp(4, 1), torch.randn(5, 4).double(), torch.randn(5)
    actual = limpet.importance(model, [(x, y)], DiagonalFisher("empirical"), likelihood=Gaussian())
    assert_same(actual, reference.fisher(model, x, y, "empirical", "gaussian"))


@pytest.mark.parametrize("kind", ["exact", "empirical"])
def test_pixels_with_ignored_targets(kind):
    model, x = nn.Conv2d(2, 4, 2).double(), torch.randn(5, 2, 3, 4).double()
    y = torch.randint(4, (5, 2, 3)).masked_fill(torch.rand(5, 2, 3) < 0.4, -100)
    y[1] = -100
    expected = reference.fisher(model, x, y, kind, call=lambda m, x: m(x).movedim(1, -1))
    assert_same(limpet.importance(model, batches(3, x, y), DiagonalFisher(kind)), expected)
    loader = batches(3, x, y.masked_fill(y < 0, 255)[:, None].to(torch.uint8))
    options = {"likelihood": Categorical(ignore_index=255)}
    assert_same(limpet.importance(model, loader, DiagonalFisher(kind), **options), expected)


@pytest.mark.parametrize("kind", ["exact", "empirical", "batched"])
@pytest.mark.parametrize("likelihood", [Categorical(-1), Bernoulli(), Gaussian()])
def test_a_mask_equals_leaving_positions_out(likelihood, kind):
    model, x = mlp(), torch.randn(4, 3, 4).double()
    y = torch.randint(3, (4, 3)) if likelihood == Categorical(-1) else torch.rand(4, 3, 3)
    options = {"estimator": DiagonalFisher(kind), "likelihood": likelihood}
    expected = limpet.importance(model, [(x[:, :2], y[:, :2])], **options)
    y[:, 2] = 99
    loader = [(x, y, torch.tensor([[1, 1, 0]] * 4))]
    actual = limpet.importance(model, loader, forward=lambda m, b: (m(b[0]), *b[1:]), **options)
    assert_same(actual, expected)


def test_class_probabilities_as_targets():
    loader = [(torch.ones(1, 1), torch.tensor([[0.9, 0.1]]))]
    actual = limpet.importance(coin(), loader, DiagonalFisher("empirical"))
    assert actual["weight"].flatten().tolist() == pytest.approx([0.16] * 2)


@pytest.mark.filterwarnings("ignore:The outputs look like probabilities")
@pytest.mark.parametrize("classes", [3, 1100])
def test_a_model_that_ends_in_a_softmax_is_read_as_its_logits(classes):
    model, (x, y) = nn.Linear(4, classes).double(), data()
    ending = {"forward": lambda m, batch: (m(batch[0]).softmax(1), batch[1])}
    for estimator in (limpet.DiagonalFisher("empirical"), limpet.HessianFree("eigenvector")):
        draws = [torch.Generator().manual_seed(0) for _ in range(2)]
        actual = limpet.importance(model, [(x, y)], estimator, generator=draws[0], **ending)
        assert_same(actual, limpet.importance(model, [(x, y)], estimator, generator=draws[1]))
    drift, of_logits = limpet.Drift(model, [(x, y)], **ending), limpet.Drift(model, [(x, y)])
    shake(model)
    assert drift() == pytest.approx(of_logits(), rel=1e-4)
    assert drift() > 1e-3


@pytest.mark.filterwarnings("ignore:The outputs look like probabilities")
def test_the_logarithms_of_a_softmax_are_not_taken_twice():
    class OfProbabilities(limpet.extend.Likelihood):
        def bind(self, prediction):
            return Categorical().bind(replace(prediction, outputs=prediction.outputs.log()))

    model = nn.Sequential(coin(), nn.Softmax(1))
    actual = limpet.importance(model, [torch.ones(1, 1)], likelihood=OfProbabilities())
    assert actual["0.weight"].flatten().tolist() == pytest.approx([0.25] * 2)


@pytest.mark.filterwarnings("ignore:The outputs look like probabilities")
def test_a_model_that_ends_in_a_softmax_may_gain_a_class():
    model = nn.Sequential(nn.Linear(1, 2, bias=False), nn.Softmax(1))
    drift = limpet.Drift(model, [torch.zeros(2, 1)])
    model[0] = nn.Linear(1, 3, bias=False)
    assert drift() == pytest.approx(math.log(3 / 2))


def test_classes_masked_with_minus_infinity():
    model, (x, _) = mlp(4, 5), data()
    blocked = torch.tensor([-math.inf, 0, 0, -math.inf, -math.inf])
    actual = limpet.importance(model, [x], forward=lambda m, x: (m(x) + blocked, None))
    assert_same(actual, reference.fisher(model, x, None, call=lambda m, x: m(x)[:, 1:3]))


def test_log_probabilities_are_logits_and_probabilities_are_warned_of():
    actual = limpet.importance(nn.Sequential(coin(), nn.LogSoftmax(1)), [torch.ones(1, 1)])
    assert actual["0.weight"].flatten().tolist() == pytest.approx([0.25] * 2)
    with pytest.warns(UserWarning, match="look like probabilities"):
        actual = limpet.importance(nn.Sequential(coin(), nn.Softmax(1)), [torch.ones(1, 1)])
    assert actual["0.weight"].flatten().tolist() == pytest.approx([0.25] * 2)


@pytest.mark.parametrize("likelihood", [None, Bernoulli()])
def test_a_model_that_ends_in_a_sigmoid_gives_the_probabilities_of_events(likelihood):
    model, x = nn.Sequential(coin(), nn.Sigmoid(), nn.Unflatten(1, (2, 1))), torch.ones(1, 1)
    for batch in (x, (x, torch.ones(1, 2, 1))):
        actual = limpet.importance(model, [batch], likelihood=likelihood)
        assert actual["0.weight"].flatten().tolist() == pytest.approx([0.25] * 2)  # p (1 − p)
    drift = limpet.Drift(model, [x], likelihood=likelihood)
    model[0].weight.data += math.log(9)  # from 0.5 to 0.9
    assert drift() == pytest.approx(0.5 * math.log(0.5 / 0.9) + 0.5 * math.log(0.5 / 0.1))


def test_a_sigmoid_before_a_cross_entropy_over_classes_gives_logits():
    model, x, y = (
        nn.Sequential(nn.Linear(2, 3), nn.Sigmoid()),
        torch.randn(5, 2),
        torch.arange(5) % 3,
    )
    assert_same(limpet.importance(model, [(x, y)]), reference.fisher(model, x, y), 1e-5)


@pytest.mark.filterwarnings("ignore:The outputs look like probabilities")
@pytest.mark.parametrize("ends", [(nn.Softmax(1), nn.Identity()), (nn.Identity(), nn.Softmax(1))])
def test_probabilities_can_be_compared_with_logits(ends):
    layers, x = [nn.Linear(2, 3), nn.Linear(2, 3)], 4 * torch.randn(9, 2)
    layers[0].bias.data += 20  # so that its logits are all positive
    then, now = (layer(x).log_softmax(1) for layer in layers)
    base, tuned = map(nn.Sequential, layers, ends)
    found = limpet.Drift(base, [x]).for_model(tuned)()
    assert found == pytest.approx((then.exp() * (then - now)).sum(1).mean().item(), rel=1e-4)


@pytest.mark.parametrize("reduce", [torch.sum, lambda outputs: outputs.sum(1)])
def test_a_model_that_returns_its_loss(reduce):
    model = Net(lambda m, x: reduce(m.a(x)), a=coin())
    with pytest.raises(ValueError, match=r"(?=.*forward)(?=.*likelihood)"):
        limpet.importance(model, [torch.ones(2, 1)])


def test_very_many_classes_are_warned_of_before_starting():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(UserWarning, match=r'49,999 backward passes.*"sample"'):
            limpet.importance(nn.Linear(4, 50_000), [torch.randn(2, 4)])


def test_many_classes_closed_form():
    model, x = nn.Linear(4, 600).double(), torch.randn(2, 4).double()
    with pytest.warns(UserWarning, match="sample"):
        actual = limpet.importance(model, [x])
    p = model(x).detach().softmax(1)
    torch.testing.assert_close(actual["weight"], (p * (1 - p)).T @ x**2 / 2)


def test_an_ambiguous_class_axis_is_asked_for():
    model, x, y = (
        nn.Conv2d(1, 3, 1).double(),
        torch.randn(2, 1, 3, 3).double(),
        torch.randint(3, (2, 3, 3)),
    )
    for batch in (x, (x, y)):
        with pytest.raises(ValueError, match=r"class axis.*dim="):
            limpet.importance(model, [batch])
    expected = reference.fisher(model, x, y, call=lambda m, x: m(x).movedim(1, -1))
    assert_same(limpet.importance(model, [(x, y)], likelihood=Categorical(dim=1)), expected)


@pytest.mark.parametrize(
    ("targets", "likelihood", "cause"),
    [
        (torch.tensor([0, 3]), Categorical(), "label 3 is out of range"),
        (torch.tensor([0, -1]), Categorical(), "label -1 is out of range"),
        (torch.tensor([0.5, 1]), Categorical(), "label 0.5 is out of range"),
        (torch.zeros(2, 2).long(), Categorical(), "do not fit"),
        (torch.full((2, 3), 2.0), Categorical(), "Gaussian"),
        (torch.tensor([-100, -100]), Categorical(), "Every target is ignored"),
        (torch.tensor([0, 1]), Categorical(dim=0), "not a class axis"),
        (torch.full((2, 3), 2.0), Bernoulli(), "out of range"),
        (torch.full((2, 3), math.nan), Gaussian(), "targets hold NaN"),
        (torch.zeros(2), Gaussian(), "do not fit"),
    ],
)
def test_bad_targets(targets, likelihood, cause):
    with pytest.raises(ValueError, match=cause):
        limpet.importance(mlp(), [(data(2)[0], targets)], likelihood=likelihood)


def test_missing_labels():
    with pytest.raises(ValueError, match="needs the true labels"):
        limpet.importance(mlp(), [data()[0]], DiagonalFisher("empirical"))


def test_a_mask_that_broadcasts_keeps_its_axes_on_square_outputs():
    model, x = nn.Conv2d(1, 3, 1).double(), torch.randn(6, 1, 4, 4).double()
    columns = torch.tensor([True, True, False, False])

    def fisher(forward, likelihood):
        return limpet.importance(model, [x], forward=forward, likelihood=likelihood)

    masked = fisher(lambda m, b: (m(b), None, columns.expand(len(b), 1, 1, 4)), Categorical(dim=1))
    assert_same(masked, fisher(lambda m, b: (m(b)[..., :2], None), Categorical(dim=1)))
    with pytest.raises(ValueError, match="does not fit"):
        fisher(lambda m, b: (m(b).mT.movedim(1, 3), None, columns.expand(len(b), 1, 4)), Gaussian())


@pytest.mark.parametrize("classes", [7, 512, 513, 768, 3000])
def test_a_sampled_label_is_where_its_draw_lies_in_the_cumulative_sum(classes):
    logits = 3 * torch.randn(40, 5, classes, dtype=torch.float64)
    logits[..., ::3] = -math.inf
    vector = Categorical(-1).bind(Prediction(logits)).sample(torch.Generator().manual_seed(1))
    draws = torch.rand(40, 5, 1, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    assert torch.equal(vector.argmax(-1), (logits.softmax(-1).cumsum(-1) < draws).sum(-1))


@pytest.mark.parametrize(
    ("likelihood", "twin"),
    [
        (Categorical(-1), lambda z: torch.distributions.Categorical(logits=z)),
        (Bernoulli(), lambda z: torch.distributions.Bernoulli(logits=z)),
        (Gaussian(), lambda z: torch.distributions.Normal(z, 1)),
    ],
)
def test_the_divergence_is_a_weighted_mean_over_the_predictions(likelihood, twin):
    outputs = torch.randn(2, 4, 5, 3, dtype=torch.float64, requires_grad=True)
    weights = torch.tensor([0, 1, 2, 5])
    then, now = (likelihood.bind(Prediction(each, mask=weights)) for each in outputs)
    actual = now.divergence(then).sum() / now.predictions
    each = torch.distributions.kl_divergence(twin(outputs[0].detach()), twin(outputs[1]))
    expected = each.flatten(1).mean(1) @ weights.double() / 8
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(kl, outputs) for kl in (actual, expected)))


def test_embeddings_get_a_hint_unless_a_likelihood_is_named():
    model, (x, _) = Net(lambda m, x: nn.functional.normalize(m.a(x)), a=mlp()), data()
    with pytest.warns(UserWarning, match=r"unit length.*Gaussian.*whole_batches"):
        limpet.importance(model, [x])
    with warnings.catch_warnings(action="error"):
        limpet.importance(model, [x], likelihood=Categorical())
        limpet.importance(model, [x], limpet.MemoryAware())
