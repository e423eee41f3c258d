"""Each refusal names its cause, and leaves the model as it was."""

import copy

import pytest
import torch
from torch import nn

import limpet
from limpet import KroneckerFisher, errors
from limpet.integrations.peft import lora_adapters
from limpet.merging import solving
from tests.helpers import data, mlp, shake
from tests.integrations.test_peft import adapted, train_a_little
from tests.merging.test_closed_forms import consolidated


@pytest.fixture
def base():
    return mlp()


def expert_of(base, **settings):
    return consolidated(shake(copy.deepcopy(base)), KroneckerFisher(), [data()], **settings)


def assert_refused(error, words, model, penalties, **settings):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(error, match=words):
        limpet.merge(model, penalties, **settings)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"weights": [1.0]}, "1 `weights` for 2 experts"),
        ({"weights": [0, 0]}, "All `weights` are zero"),
        ({"weights": [1, -1]}, r"weights\[1\]"),
        ({"weights": [float("nan"), 1]}, r"weights\[0\]"),
        ({"weights": ["1", "2"]}, r"weights\[0\]"),
        ({"weights": 0.5}, "must be a list"),
        ({"weights": {0: 1, 1: 1}}, "must be a list"),
        ({"damping": -0.1}, "`damping`"),
        ({"shrink": 1.5}, "`shrink`"),
    ],
)
def test_bad_settings(base, settings, words):
    assert_refused(errors.ArgumentError, words, base, [expert_of(base)] * 2, **settings)


def test_what_is_no_list_of_experts(base, tmp_path):
    good = expert_of(base)
    (tmp_path / "cut").write_bytes(b"\x08")
    for error, words, penalties in [
        (errors.BadValueError, "is empty", []),
        (errors.BadTypeError, "must be a list", good),
        (errors.BadTypeError, "must be a list", "expert.safetensors"),
        (errors.BadTypeError, r"penalties\[1\].*Sequential", [good, mlp()]),
        (errors.MissingFileError, "nowhere", [good, tmp_path / "nowhere"]),
        (errors.UnreadableError, "cut off", [good, str(tmp_path / "cut")]),
        (errors.BadValueError, "holds nothing", [limpet.Penalty(base, good.estimator, strength=1)]),
    ]:
        assert_refused(error, words, base, penalties)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_a_penalty_from_before_tuning(base, dtype):
    model = copy.deepcopy(base).to(dtype)
    early = consolidated(model, KroneckerFisher(), [data(dtype=dtype)])
    shake(model)
    words = r"penalties\[1\].*before tuning"
    assert_refused(errors.BadValueError, words, base, [expert_of(base), early])


def test_an_anchor_for_each_of_several_tasks(base):
    penalty = expert_of(base, anchors="each")
    limpet.merge(copy.deepcopy(base), [penalty])
    penalty.consolidate([data()])
    assert_refused(errors.BadValueError, "no single expert", base, [penalty])


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (lambda: mlp(4, 5, 4), r"'2\.weight' with the shape"),
        (lambda: mlp(4, 5, 3, 3), "'4.weight'"),
    ],
)
def test_a_parameter_that_does_not_fit(base, other, words):
    assert_refused(errors.MismatchError, words, base, [expert_of(base), expert_of(other())])


def test_adapters_and_the_wrong_base(base):
    model, fisher = adapted(base, ["0", "2"]), KroneckerFisher(rank=2)
    early = consolidated(model, fisher, [data()], adapters=lora_adapters)
    train_a_little(model)
    penalty = consolidated(model, fisher, [data()], adapters=lora_adapters)
    assert_refused(errors.BadValueError, "before tuning", base, [early])
    assert_refused(
        errors.MismatchError, "`adapters=`", base, [consolidated(model, fisher, [data()])]
    )
    assert_refused(errors.MismatchError, "on another '0.weight'", mlp(), [penalty])
    assert_refused(errors.MismatchError, "carries a trained adapter", model, [penalty])


def test_weights_that_the_model_ties():
    model = mlp(4, 4, 4)
    penalty = expert_of(model)
    model[2].weight = model[0].weight
    assert_refused(errors.MismatchError, "ties it", model, [penalty])


def test_a_solve_that_does_not_converge(base, monkeypatch):
    monkeypatch.setattr(solving, "MOST_ITERATIONS", 2)
    penalties = [expert_of(base) for _ in range(3)]
    assert_refused(errors.NotConvergedError, "'0.weight' did not converge", base, penalties)


def test_a_result_that_is_not_finite_or_is_the_base():
    def held(weight, importance):
        model = nn.Linear(1, 1, bias=False)
        penalty = limpet.Penalty(model, limpet.DiagonalFisher(), strength=1.0)
        nn.init.constant_(model.weight, weight)
        penalty.add({"weight": torch.full((1, 1), importance)})
        return penalty

    model = nn.Linear(1, 1, bias=False).half()
    nn.init.zeros_(model.weight)
    assert_refused(errors.NotFiniteError, "does not fit in torch.float16", model, [held(1e6, 1.0)])
    assert_refused(errors.DegenerateError, "zero everywhere", model, [held(1, 0.0)])
    with pytest.warns(errors.LimpetWarning, match="is the base"):
        limpet.merge(model, [held(1, 1.0), held(-1, 1.0)])
    nn.init.constant_(model.weight, torch.nan)
    assert_refused(errors.NotFiniteError, "intact base", model, [held(1, 1.0)])


def test_an_interrupt_while_writing_is_undone(base, monkeypatch):
    penalties, copy_, interrupts = [expert_of(base)], torch.Tensor.copy_, [KeyboardInterrupt("^C")]

    def interrupted(tensor, source):
        if tensor is base[2].weight and interrupts:
            raise interrupts.pop()
        return copy_(tensor, source)

    monkeypatch.setattr(torch.Tensor, "copy_", interrupted)
    assert_refused(KeyboardInterrupt, "C", base, penalties)
