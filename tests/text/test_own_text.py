import copy

import pytest
import torch
import transformers

from limpet import errors
from limpet.integrations.transformers import own_text
from tests.helpers import mlp
from tests.integrations import tiny_language as tiny
from tests.text import tiny as toy


def texts(batches):
    """Each as its words, those that the model was given in brackets."""
    return [
        " ".join(
            tiny.WORDS[token] if label != -100 else f"[{tiny.WORDS[token]}]"
            for token, label, present in zip(*row, strict=True)
            if present
        )
        for batch in batches
        for row in zip(batch["input_ids"], batch["labels"], batch["attention_mask"], strict=True)
    ]


def test_tokens_follow_the_models_own_distribution_whatever_its_config():
    model = tiny.model().eval()
    model.generation_config.update(do_sample=True, top_k=1, temperature=0.1)
    batches = own_text(model, tiny.tokenizer(), examples=2000, tokens=3)
    written = torch.stack([row for b in batches for row in b["input_ids"] if len(row) == 3])
    first = model(torch.tensor([[0]])).logits[0, -1].softmax(-1)
    pairs = torch.stack([torch.zeros(12, dtype=torch.long), torch.arange(12)], 1)
    expected = first[:, None] * model(pairs).logits[:, -1].softmax(-1)
    expected[1] = first[1] * torch.eye(12)[1]  # a text that has ended is padded
    found = (written[:, 1] * 12 + written[:, 2]).bincount(minlength=144).view(12, 12) / len(written)
    assert ((found - expected).abs() <= 4 * (expected / 2000).sqrt() + 1e-3).all()


def test_it_leaves_the_model_and_draws_from_the_generator_alone():
    model, tokenizer = tiny.model(r=2, lora_dropout=0.5).train(), tiny.tokenizer()
    before, stream = copy.deepcopy(model.state_dict()), torch.get_rng_state()

    def written(generator=None):
        return texts(own_text(model, tokenizer, examples=5, generator=generator))

    assert written(torch.Generator().manual_seed(1)) == written(torch.Generator().manual_seed(1))
    assert torch.equal(torch.get_rng_state(), stream)
    assert written() != written()
    assert all(len(text.split()) <= 12 for text in written())
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_prompts_and_templates_do_not_count():
    model, chat = tiny.model(context=30), tiny.tokenizer(chat=True)
    first, second = texts(own_text(model, tiny.tokenizer(), examples=2, prompts=["a b c", "d"]))
    assert first.startswith("[a] [b] [c] ")
    assert second.startswith("[d] ")
    assert (first + second).count("[") == 4
    (answer,) = texts(own_text(model, chat, examples=1, prompts=["a"]))
    assert answer.startswith("[<s>] [user] [a] [<end>] [<s>] [assistant] ")
    for conversation in texts(own_text(model, chat, examples=8, tokens=10)):
        question, answer = conversation.split(" [assistant] ")
        assert question.startswith("[<s>] [user] ")
        assert "[" not in answer


def test_what_cannot_write_is_refused():
    model, tokenizer = tiny.model(), tiny.tokenizer()
    for other in (mlp(), transformers.LlamaForSequenceClassification(model.config)):
        with pytest.raises(errors.UnsupportedError, match="cannot write"):
            own_text(other, tokenizer)
    for prompts in ("a b", [], [3], ["a " * 12], [[{"role": "user", "content": "a"}]]):
        with pytest.raises(errors.ArgumentError, match="prompts"):
            own_text(model, tokenizer, prompts=prompts)


def test_tools_reach_the_template_and_documents_leave_it_out():
    model, chat = toy.model(), toy.tokenizer(toy.TEMPLATE)
    options = {"tools": toy.TOOLS, "chat_template_kwargs": {"begin": "b"}}
    (text,) = toy.texts(own_text(model, chat, examples=1, prompts=["a"], **options))
    assert text.startswith("[tools] [j] [<end>] [user] [a] [<end>] [assistant] [b] ")
    documents = toy.texts(own_text(model, chat, examples=8, template=False))
    assert all(text.count("[") == 1 for text in documents)
    assert len({text.split()[0] for text in documents}) > 2
