"""What a merge must know besides the weights: running statistics, ties and the exact base."""

import copy
import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn import functional as F

import limpet
from limpet import DiagonalFisher, KroneckerFisher, errors
from limpet.integrations.peft import lora_adapters
from tests.data.test_huggingface import gpt2
from tests.helpers import data, mlp, shake
from tests.integrations.test_peft import adapted, train_a_little
from tests.merging.test_closed_forms import consolidated, merged
from tests.merging.test_refusals import assert_refused

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:.*tie_word_embeddings")
TEXT = {"input_ids": torch.tensor([[0, 1, 2, 3, 4, 0], [4, 2, 1, 3, 0, 1]])}


def without_record(penalty):
    """As an earlier release saved it."""
    state = {k: v for k, v in penalty.state_dict().items() if not k.startswith("statistics/")}
    header = json.loads(state["limpet"])
    del header["record"]
    penalty.load_state_dict(state | {"limpet": json.dumps(header)})
    return penalty


def normalised():
    return nn.Sequential(nn.Linear(6, 24), nn.BatchNorm1d(24), nn.ReLU(), nn.Linear(24, 3))


def fitted(model, inputs, labels, rate):
    optimizer = torch.optim.Adam(model.train().parameters(), rate)
    for _ in range(60):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return model.eval()


@pytest.mark.parametrize("lora", [False, True])
def test_batch_norm_experts_merge_into_a_model_as_good_as_they_are(lora, tmp_path):
    def task(scale, shift):
        inputs = torch.randn(512, 6)
        return inputs * scale + shift, inputs[:, :3].argmax(1)

    base, experts, files = fitted(normalised(), *task(1, 0), 0.02), [], []
    for name in "ab":
        expert, own = copy.deepcopy(base), task(2, -5)
        if lora:
            expert = get_peft_model(expert, LoraConfig(r=2, target_modules=["0"]))
        experts.append(fitted(expert, *own, 1e-3))
        options = {"adapters": lora_adapters} if lora else {}
        consolidated(expert, KroneckerFisher(), [own], **options).save(tmp_path / name)
        files.append(tmp_path / name)
    inputs, labels = task(2, -5)
    before, after, *theirs = (
        (each(inputs).argmax(1) == labels).float().mean()
        for each in (base, merged(base, files), *experts)
    )
    assert before + 0.1 < min(theirs) < after + 0.02


def test_running_statistics_are_the_weighted_mean_of_those_at_consolidation():
    base, penalties, expected = normalised(), [], 0
    for weight in (0.25, 0.75, 0):
        expert = shake(copy.deepcopy(base))
        expert(x := torch.randn(9, 6) + 4 * weight)
        penalties.append(consolidated(expert, DiagonalFisher(), [x]))
        expected += weight * torch.cat([expert[1].running_mean, expert[1].running_var])
        expert(x)
    layer = merged(base, penalties, weights=[1, 3, 0])[1]
    torch.testing.assert_close(torch.cat([layer.running_mean, layer.running_var]), expected)
    with pytest.warns(errors.LimpetWarning, match="no running statistics"):
        layer = merged(base, [without_record(penalties[0])])[1]
    assert torch.equal(layer.running_mean, base[1].running_mean)


def with_own_embedding(base):
    expert = adapted(base, ["c_attn"], modules_to_save=["wte"])
    train_a_little(expert)
    return expert, consolidated(expert, DiagonalFisher(), [TEXT], adapters=lora_adapters)


def assert_merges_into_the_expert(base, expert, penalty):
    model = merged(base, [penalty], damping=0.0).eval()
    torch.testing.assert_close(model(**TEXT).logits, expert.eval()(**TEXT).logits)


def test_a_copy_of_a_tied_embedding_merges_only_into_an_untied_model():
    base = gpt2()
    expert, penalty = with_own_embedding(base)
    assert_refused(errors.MismatchError, "lm_head.weight.*Untie", base, [penalty])
    untied = copy.deepcopy(base)
    untied.lm_head.weight = nn.Parameter(base.lm_head.weight.detach().clone())
    assert_merges_into_the_expert(untied, expert, penalty)
    assert_refused(errors.MismatchError, "Untie", base, [without_record(penalty)])


def test_a_copy_that_keeps_the_tie_merges_into_the_tied_model():
    base = gpt2()
    expert = adapted(base, ["c_attn"], modules_to_save=["wte", "lm_head"])
    copies = [each.modules_to_save["default"] for each in (expert.transformer.wte, expert.lm_head)]
    copies[1].weight = copies[0].weight
    train_a_little(expert)
    penalty = consolidated(expert, DiagonalFisher(), [TEXT], adapters=lora_adapters)
    assert_merges_into_the_expert(base, expert, penalty)


@pytest.mark.parametrize("trained", ["0.weight", "2.weight"])
def test_ties_must_agree_whichever_side_was_trained(trained):
    apart = mlp(4, 4, 4)
    tied = copy.deepcopy(apart)
    tied[2].weight = tied[0].weight
    for base, other, words in [(apart, tied, "Untie"), (tied, apart, "Tie them")]:
        expert = shake(copy.deepcopy(base))
        penalty = consolidated(expert, DiagonalFisher(), [data()], parameters=[trained])
        assert_refused(errors.MismatchError, words, other, [penalty])
        limpet.merge(copy.deepcopy(base), [penalty])


@pytest.mark.parametrize(
    ("tuned_in", "merged_in"),
    [
        (torch.bfloat16, torch.bfloat16),
        (torch.float16, torch.float16),
        (torch.float32, torch.bfloat16),
        (torch.bfloat16, torch.float32),
    ],
)
def test_a_model_that_holds_a_small_merge_is_not_taken_for_the_base(tuned_in, merged_in, tmp_path):
    base = mlp(32, 32, 3, dtype=torch.float32)
    for name in "ab":
        config = LoraConfig(r=2, target_modules=["0"])
        expert = get_peft_model(copy.deepcopy(base).to(tuned_in), config)
        nn.init.normal_(expert.base_model.model[0].lora_B["default"].weight, std=5e-5)
        batches = [torch.randn(64, 32).to(tuned_in)]
        penalty = consolidated(expert, KroneckerFisher(rank=8), batches, adapters=lora_adapters)
        penalty.save(tmp_path / name)
    model = merged(base.to(merged_in), [tmp_path / "a"])
    for name in "ab":
        assert_refused(errors.MismatchError, "on another '0.weight'", model, [tmp_path / name])
