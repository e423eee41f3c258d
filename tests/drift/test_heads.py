"""Outputs that are not one fixed softmax: other problem types, new classes and embeddings."""

import pytest
import torch
import transformers as hf
from torch import distributions as D
from torch import nn
from torch.nn import functional as F

import limpet
from limpet import errors
from tests.data.test_huggingface import SMALL, padded
from tests.drift.test_drift import through_a_file
from tests.helpers import Net, assert_same, mlp, shake


def classifier(labels=3, problem_type=None, head=hf.BertForSequenceClassification):
    config = hf.BertConfig(**SMALL, intermediate_size=4, num_labels=labels)
    config.problem_type = problem_type
    return shake(head(config).double()).eval()


@pytest.mark.parametrize(
    ("outputs", "problem_type", "labels", "likelihood"),
    [
        (3, "multi_label_classification", None, limpet.Bernoulli()),
        (3, None, torch.eye(5, 3), limpet.Bernoulli()),
        (3, "regression", None, limpet.Gaussian()),
        (1, None, torch.rand(5), limpet.Gaussian()),
        (3, "single_label_classification", torch.full((5, 3), 1 / 3), limpet.Categorical()),
    ],
)
def test_the_problem_type_is_read_as_transformers_reads_it(
    outputs, problem_type, labels, likelihood
):
    model, features = classifier(outputs, problem_type), padded()
    batches = [features | ({} if labels is None else {"labels": labels})]
    expected = limpet.importance(model, batches, likelihood=likelihood)
    assert_same(limpet.importance(model, batches), expected)
    drift, then = limpet.Drift(model, batches), model(**features).logits
    family = {
        limpet.Bernoulli: lambda z: D.Bernoulli(logits=z),
        limpet.Gaussian: lambda z: D.Normal(z, 1),
        limpet.Categorical: lambda z: D.Categorical(logits=z),
    }[type(likelihood)]
    expected = D.kl_divergence(family(then), family(shake(model)(**features).logits)).mean()
    assert drift() == pytest.approx(expected.item())


def test_a_head_of_the_user_s_own_is_not_guessed_from_its_backbone_s_config():
    def logit(model, ids):
        return model.head(model.bert(ids).pooler_output)

    model = Net(logit, bert=classifier(1, head=hf.BertModel), head=nn.Linear(4, 1).double())
    with pytest.raises(errors.BadValueError, match="single logit"):
        limpet.Drift(model, [padded()["input_ids"]])


@pytest.mark.parametrize("kind", ["narrow", "wide", "multi-label"])
def test_a_new_class_had_no_probability(kind):
    classes = 1500 if kind == "wide" else 3
    model, x = nn.Sequential(nn.Linear(4, classes)), torch.randn(6, 4)
    is_multi = kind == "multi-label"
    y = torch.eye(6, 3) if is_multi else torch.randint(3, (6,))
    drift = limpet.Drift(model, [(x, y)], likelihood=limpet.Bernoulli() if is_multi else None)
    old, model[0] = model[0], nn.Linear(4, classes + 1)
    model[0].weight.data[:-1], model[0].bias.data[:-1] = old.weight.data, old.bias.data
    model[0].bias.data[-1] = 6 if kind == "wide" else 1
    now = model(x)
    taken = now[:, -1].sigmoid() if is_multi else now.softmax(-1)[:, -1]
    expected = -(1 - taken).log().mean() / (4 if is_multi else 1)
    assert drift() == pytest.approx(expected.item(), rel=1e-3)
    assert drift.report().loss_change == pytest.approx(expected.item(), rel=1e-3)
    ours, true = (torch.autograd.grad(t, model[0].bias)[0][-1] for t in (drift.loss(6), expected))
    assert ours.item() == pytest.approx(true.item(), rel=1e-3)


def similarity_drift(then, now):
    def neighbours(vectors, i):
        others = torch.cat([vectors[:i], vectors[i + 1 :]])
        return D.Categorical(logits=20 * F.cosine_similarity(vectors[i], others))

    each = [
        D.kl_divergence(neighbours(then.detach(), i), neighbours(now, i)) for i in range(len(then))
    ]
    return torch.stack(each).mean()


@pytest.mark.parametrize("size", [1, 5, 70])
def test_unit_vectors_are_compared_in_groups_however_they_are_batched(size):
    model = Net(lambda m, x: F.normalize(m.net(x), dim=-1), net=mlp(4, 6))
    x = torch.randn(70, 4).double()
    state, then = through_a_file(limpet.Drift(model, x.split(size)).state_dict()), model(x)
    drift = limpet.Drift(model, None)
    drift.load_state_dict(state)
    rotation = -torch.linalg.qr(torch.randn(6, 6).double()).Q
    for parameter in model.parameters():
        parameter.data = rotation @ parameter.data
    assert drift() == pytest.approx(0, abs=1e-12)
    now = shake(model, 0.1)(x)
    first, rest = (similarity_drift(then[part], now[part]) for part in (slice(32), slice(32, 70)))
    assert drift() == pytest.approx((32 * first + 38 * rest).item() / 70)
    assert drift.measure(2).mean == pytest.approx(first.item())
    ours, true = (torch.autograd.grad(t, model.net[0].weight) for t in (drift.loss(), first))
    torch.testing.assert_close(ours, true)


class Sentences(nn.Sequential):
    """Called as a SentenceTransformer is."""

    encode = None

    def forward(self, features):
        return features | {"sentence_embedding": self[0](features["input_ids"])}


def test_the_columns_of_sentence_transformers_are_each_other_s_neighbours():
    model, ids = Sentences(nn.EmbeddingBag(9, 5).double()), torch.randint(9, (2, 6, 4))
    batch = {"anchor_input_ids": ids[0], "positive_input_ids": ids[1], "anchor_modality": "text"}
    pairs, single = (limpet.Drift(model, [b]) for b in (batch, {"input_ids": ids[0]}))
    then = model[0](ids.flatten(0, 1))
    now = shake(model)[0](ids.flatten(0, 1))
    assert pairs() == pytest.approx(similarity_drift(then, now).item())
    assert single() == pytest.approx(similarity_drift(then[:6], now[:6]).item())
    assert 0 < pairs.report().top1_agreement <= 1
    assert limpet.importance(model, [batch])["0.weight"].sum() > 0
    options = {"likelihood": limpet.Similarities(), "whole_batches": True}
    assert limpet.importance(model, [batch], **options)["0.weight"].sum() > 0


def test_a_bare_encoder_is_pooled_without_its_padding():
    model, batch = classifier(head=hf.BertModel), padded()

    def vectors():
        lengths = batch["attention_mask"].sum(1)
        each = [model(ids[None, :n]) for ids, n in zip(batch["input_ids"], lengths, strict=True)]
        parts = [(r.pooler_output, r.last_hidden_state.mean(1)) for r in each]
        return torch.cat([torch.cat([F.normalize(p) for p in pair], 1) for pair in parts])

    drift, then = limpet.Drift(model, [batch]), vectors()
    shake(model)
    assert drift() == pytest.approx(similarity_drift(then, vectors()).item())
    with pytest.raises(errors.BadValueError, match="three embeddings"):
        limpet.Drift(model, [padded([3, 3])])()
