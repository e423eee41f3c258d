import copy
import itertools
import json

import peft
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

import limpet
from limpet import errors
from tests.data.test_huggingface import padded, t5
from tests.drift.test_causal_lm import build, chats, input_shapes, logits_of, true_drift
from tests.drift.test_drift import divergences
from tests.drift.test_heads import classifier
from tests.helpers import data, mlp, shake


def words(ids):
    return [f" w{each}" for each in ids]


def test_the_statistics_of_a_classifier():
    base, (x, y) = mlp(), data(200)
    tuned = shake(copy.deepcopy(base))
    keep = {"tight": limpet.Keep([x[:9]], held_out=[(x, y)], max_drift=1e-3), "loose": [x]}
    report = limpet.compare(base, tuned, keep, max_drift=9)
    then, now = base(x).detach(), tuned(x).detach()
    each, kind = divergences(then, now), report.kinds["tight"]
    assert kind.drift == pytest.approx(each.mean().item())
    assert kind.error == pytest.approx(each.std().item() / 200**0.5)
    assert kind.top1_agreement == pytest.approx(
        (then.argmax(1) == now.argmax(1)).double().mean().item()
    )
    assert kind.loss_change == pytest.approx(
        (F.cross_entropy(now, y) - F.cross_entropy(then, y)).item()
    )
    assert kind.tail["p99"] == pytest.approx(each.quantile(0.99, interpolation="nearest").item())
    assert [example.index for example in kind.worst] == each.topk(5).indices.tolist()
    assert (kind.predictions, kind.limit, report.kinds["loose"].limit) == (200, 1e-3, 9)
    assert report.kinds["loose"].loss_change is None
    assert not report.within_limit
    assert str(report).startswith('Over the limit on "tight".')


@pytest.mark.parametrize("given", ["none", "the model under the adapter", "a copy"])
def test_an_adapter_with_its_worst_tokens_and_both_answers(given):
    inner, rows = build(), chats()
    base = copy.deepcopy(inner)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    tuned = peft.get_peft_model(inner, config).train()
    reference = {"none": None, "a copy": base}.get(given, inner)
    keep = limpet.Keep(rows, decode=words)
    (kind,) = limpet.compare(reference, tuned, keep, answer_tokens=4).kinds.values()
    assert tuned.training
    assert kind.drift == pytest.approx(true_drift(base, tuned, rows).item(), rel=1e-3)
    worst = kind.worst[0]
    row = rows[worst.index]
    then, now = (logits_of(model, row) for model in (base, tuned))
    assert [token.text for token in worst.tokens] == words(row["input_ids"][0].tolist())
    shaded = [token.drift for token in worst.tokens]
    assert set(shaded[:-3]) == {None}
    assert shaded[-3:] == pytest.approx(divergences(then, now).tolist(), rel=1e-3)
    probability, token = now[-1].softmax(0).max(0)
    assert worst.tokens[-1].tuned[0] == (f" w{token}", pytest.approx(probability.item(), rel=1e-3))
    for side, model in (("base", base), ("tuned", tuned)):
        ids = row["input_ids"][0, :-3].tolist()
        for _ in range(4):
            ids.append(int(model(input_ids=torch.tensor([ids])).logits[0, -1].argmax()))
        answer = list(itertools.takewhile(lambda token: token != 2, ids[-4:]))
        assert worst.answers[side].rstrip("…") == "".join(words(answer))


def test_a_model_that_ends_its_turn_less_often_is_named():
    base, rows = build(hf.PhiForCausalLM), chats()
    for row in rows:
        row["input_ids"][0, -1] = row["labels"][0, -1] = 2
    tuned = copy.deepcopy(base)
    base.lm_head.bias.data[2] += 6
    report = limpet.compare(base, tuned, {"answers": rows})
    ends = [sum(logits_of(m, r)[-1].softmax(0)[2].item() for r in rows) / 6 for m in (base, tuned)]
    assert list(report.kinds["answers"].end_of_turn.values()) == pytest.approx(ends, rel=1e-3)
    assert "ends its turn less often" in str(report)
    assert "ends its turn" not in str(limpet.compare(tuned, base, {"answers": rows}))


def test_what_may_be_uploaded_quotes_nothing(tmp_path):
    base = build()
    keep = limpet.Keep(chats(), decode=lambda ids: ["SECRET"] * len(ids))
    report = limpet.compare(base, shake(copy.deepcopy(base)), keep, answer_tokens=2)
    for name, examples in itertools.product(("a.html", "a.json"), (True, False)):
        report.save(tmp_path / name, examples=examples)
        assert ("SECRET" in (tmp_path / name).read_text("utf-8")) == examples
    assert json.loads((tmp_path / "a.json").read_text()) == report.to_dict(examples=False)
    assert report.to_dict(examples=False)["kinds"]["kept"]["worst"] == []
    assert "SECRET" not in str(report) + repr(report)
    with pytest.raises(errors.BadValueError, match="html"):
        report.save(tmp_path / "a.txt")


class Memory(dict):
    put = dict.__setitem__


def test_the_base_s_predictions_are_cached_unless_private_and_never_stale():
    base, rows, cache = build(), chats(), Memory()
    tuned, shapes = shake(copy.deepcopy(base)), input_shapes(base)
    limpet.compare(base, tuned, limpet.Keep(rows, cache=cache))
    assert not cache
    keep = limpet.Keep(rows, cache=cache, private=False)
    cold = limpet.compare(base, tuned, keep)
    shapes.clear()
    assert limpet.compare(base, tuned, keep) == cold
    assert max(shape.numel() for shape in shapes) < 9
    base.get_input_embeddings().weight.data[rows[0]["input_ids"][0, -2]] += 1
    expected = true_drift(base, tuned, rows).item()
    assert limpet.compare(base, tuned, keep).drift == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("model", "labels", "shaded"),
    [
        (classifier, torch.randint(3, (5,)), 1),
        (lambda: classifier(head=hf.BertForTokenClassification), torch.randint(3, (5, 4)), 4),
        (t5, torch.randint(5, (5, 3)), 3),
        (lambda: classifier(1), torch.rand(5), 0),
        (lambda: classifier(head=hf.BertModel), torch.rand(5), 0),
    ],
)
def test_other_models_quote_their_inputs(model, labels, shaded, tmp_path):
    base, batch = model(), padded([4] * 5) | {"labels": labels}
    report = limpet.compare(base, shake(copy.deepcopy(base)), limpet.Keep([batch], decode=words))
    worst = report.kinds["kept"].worst[0]
    assert [token.text for token in worst.tokens[:4]] == words(batch["input_ids"][worst.index])
    assert sum(token.drift is not None for token in worst.tokens) == shaded
    report.save(tmp_path / "report.html")


def test_a_copy_in_lower_precision_and_added_tokens_can_be_compared():
    base, rows = build(), chats()
    assert 0 < limpet.compare(base, copy.deepcopy(base).bfloat16(), rows).drift < 1e-3
    grown = copy.deepcopy(base)
    grown.resize_token_embeddings(40, mean_resizing=False)
    assert limpet.compare(base, grown, rows).drift > 0.1


def test_what_cannot_be_compared_is_refused():
    base, rows, x = build(), chats(), data()[0]
    for tuned, cause in [
        (build(hf.GPT2LMHeadModel), "architecture"),
        (build(hidden_size=12), "architecture"),
        (build(vocab_size=40), "vocabulary"),
        (build(vocab_size=20), "vocabulary"),
    ]:
        with pytest.raises(errors.MismatchError, match=cause):
            limpet.compare(base, tuned, rows)
    with pytest.raises(errors.MismatchError, match="architecture"):
        limpet.compare(mlp(), nn.Linear(5, 3).double(), [x])
    with pytest.raises(errors.BadValueError, match="no PEFT adapter"):
        limpet.compare(None, base, rows)
    with pytest.raises(errors.BadTypeError, match="own_kinds"):
        limpet.compare(base, build(), ["Some text."])
    for nothing in ({}, {"old": []}):
        with pytest.raises(errors.BadValueError):
            limpet.compare(base, build(), nothing)


def test_the_means_over_many_pixels_are_exact_and_their_tail_is_near():
    base, tuned, x = nn.Conv2d(2, 3, 1), nn.Conv2d(2, 3, 1), torch.rand(3, 2, 64, 64)
    keep = limpet.Keep([x], likelihood=limpet.Categorical(dim=1))
    kind = limpet.compare(base, tuned, keep).kinds["kept"]
    then, now = (model(x).detach().movedim(1, -1) for model in (base, tuned))
    same = then.argmax(-1) == now.argmax(-1)
    assert kind.top1_agreement == pytest.approx(same.double().mean().item())
    assert kind.tail["median"] == pytest.approx(divergences(then, now).median().item(), rel=0.1)


def test_an_endless_stream_is_read_in_part():
    report = limpet.compare(mlp(), mlp(), itertools.repeat(data(1024)))
    assert report.kinds["kept"].examples == 4096
