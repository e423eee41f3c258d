import peft
import pytest
import torch

from limpet import errors
from limpet.text.generation import generate
from tests.text import tiny

PREFIX = tiny.ids("system a b c d e f user")
PROMPTS = [PREFIX + list(range(6, 6 + n)) for n in (1, 5, 2, 9, 0, 3)] + [[0], [*PREFIX[:3], 2, 2]]
LENGTHS = [7, 2, 6, 3, 1, 0, 5, 4]


def prompt_learner(config):
    return peft.get_peft_model(tiny.model(), config(task_type="CAUSAL_LM", num_virtual_tokens=3))


MODELS = {
    "rotary positions": tiny.model,
    "learned positions": lambda: tiny.model("GPT2"),
    "sliding window": lambda: tiny.model("Mistral", sliding_window=4),
    "no position_ids": lambda: tiny.model("Bloom"),
    "recurrent": lambda: tiny.model("Mamba", state_size=4),
    "convolution": lambda: tiny.model(
        "Lfm2", num_hidden_layers=2, layer_types=["conv", "full_attention"]
    ),
    "prefix tuning": lambda: prompt_learner(peft.PrefixTuningConfig),
    "prompt tuning": lambda: prompt_learner(peft.PromptTuningConfig),
}


@torch.no_grad()
def one_at_a_time(model, prompt, uniforms):
    tokens = list(prompt)
    for uniform in uniforms:
        logits = model(input_ids=torch.tensor([tokens])).logits[0, -1]
        tokens.append(int((logits.double().softmax(-1).cumsum(-1) < uniform).sum()))
        if tokens[-1] == 1:
            break
    return tokens[len(prompt) :]


@pytest.mark.parametrize("name", MODELS)
def test_padding_and_caches_change_no_token(name):
    model = MODELS[name]().eval()
    uniforms = 1 - torch.rand(sum(LENGTHS), generator=torch.Generator().manual_seed(3))
    pairs = zip(PROMPTS, uniforms.split(LENGTHS), strict=True)
    expected = [one_at_a_time(model, *pair) for pair in pairs]
    draws = torch.Generator().manual_seed(3)
    assert generate(model, PROMPTS, LENGTHS, ends={1}, generator=draws) == expected


def test_the_prefix_is_read_once_and_a_finished_text_no_more():
    model, read = tiny.model(), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, x: read.append(x[0].numel()))
    prompts = [[*PREFIX, token] for token in range(6, 16)]
    written = generate(model, prompts, [12] * 10, ends={1, 6}, generator=torch.Generator())
    assert min(map(len, written)) < 12
    assert sum(read) == len(PREFIX) + sum(map(len, written))
    assert len(read) == 1 + max(map(len, written))


def test_a_frozen_head_is_not_copied_for_each_text():
    model = tiny.model(vocab_size=17).requires_grad_(False)
    with torch.profiler.profile(record_shapes=True) as profile:
        generate(
            model, [[t, 6, 7] for t in range(5)], [1] * 5, ends=(), generator=torch.Generator()
        )
    assert not any([5, 16, 17] in event.input_shapes for event in profile.events())


def test_logits_that_are_not_finite_raise():
    model = tiny.model()
    model.lm_head.weight.data[3] = torch.nan
    with pytest.raises(errors.NotFiniteError):
        generate(model, [[0]], [2], ends=(), generator=torch.Generator())
