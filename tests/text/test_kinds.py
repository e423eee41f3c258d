import re

import peft
import pytest
import torch

import limpet
from limpet import errors
from limpet.text import kinds
from limpet.text.kinds import own_kinds
from limpet.text.shipped import shipped
from tests.text import tiny

NO_CHATS = {"answers": None, "answer starts": None}


@pytest.fixture(autouse=True)
def few_texts(monkeypatch):
    sizes = {"documents": (16, 0.25), "answers": (12, 0.2), "answer starts": (32, 0.5)}
    monkeypatch.setattr(kinds, "SIZES", sizes)


def everything(kind, words=tiny.WORDS):
    return tiny.texts(kind.held_out + kind.examples, words)


def tuned(model):
    return peft.get_peft_model(
        model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    )


def test_a_chat_model_with_a_tiny_vocabulary_and_context():
    stream, model = torch.get_rng_state(), tiny.model()
    torch.set_rng_state(stream)
    own = own_kinds(model, tiny.tokenizer(tiny.TEMPLATE))
    assert torch.equal(torch.get_rng_state(), stream)
    assert list(own) == ["documents", "answers", "answer starts"]
    for kind in own.values():
        texts = everything(kind)
        assert len(set(texts)) == len(texts) > 20
        assert max(len(text.split()) for text in texts) <= 24
        assert not kind.private
    documents = everything(own["documents"])
    assert len({text.split()[0] for text in documents}) > 3
    assert sum(text.startswith("<s>") for text in documents) > len(documents) / 2
    answers = everything(own["answers"])
    assert all(re.fullmatch(r"(\[\S+\] )+\[assistant\]( [^[ ]+)+", text) for text in answers)
    assert any(text.endswith(" <end>") for text in answers)
    starts = everything(own["answer starts"])
    assert all(re.fullmatch(r"(\[\S+\] )+\[assistant\] [^[ ]+", text) for text in starts)


def test_shipped_prompts_are_varied_and_no_request_is_on_both_sides():
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No.') }}{% endif %}"
    tokenizer = tiny.english_tokenizer(refusal + tiny.TEMPLATE)
    own = own_kinds(tiny.model(vocab_size=640, max_position_embeddings=96), tokenizer)

    def side(names, part):
        rows = [row for name in names for row in tiny.rows(getattr(own[name], part))]
        return "\n".join(tokenizer.decode([t for t in tokens if t < 600]) for tokens, _ in rows)

    openings = shipped("documents", tokenizer)
    assert not any("据报道" in text for text in openings["languages"])
    for name in ("prose", "code"):
        assert any(text[:30] in side(["documents"], "examples") for text in openings[name])
    requests = shipped("requests", tokenizer)
    held_out, trained = (
        {text for text in requests["requests"] + requests["brief"] if text in chats}
        for chats in (side(NO_CHATS, "held_out"), side(NO_CHATS, "examples"))
    )
    assert min(len(held_out), len(trained)) > 8
    assert not held_out & trained
    assert re.search(r"assistant [^\n]+ <end> user", side(["answer starts"], "examples"))


def test_a_thinking_model_is_held_before_and_after_its_thought():
    words = [*tiny.WORDS, "<think>", "</think>"]
    model, tokenizer = tiny.model(vocab_size=len(words)), tiny.tokenizer(tiny.TEMPLATE, words)
    own = own_kinds(model, tokenizer, chat_template_kwargs={"begin": "<think>"})
    for name in NO_CHATS:
        texts = everything(own[name], words)
        assert all(re.search(r"\[assistant\] \[<think>\] [^[]", text) for text in texts)
        assert sum(bool(re.search(r"</think>\]? [^[]", text)) for text in texts) > len(texts) / 2


def test_a_base_model_that_only_ships_a_template_has_documents_alone():
    tokenizer = tiny.tokenizer(tiny.TEMPLATE.replace("<end>", "<turn>"))
    tokenizer.add_special_tokens({"extra_special_tokens": ["<turn>"]})
    assert list(own_kinds(tiny.model(), tokenizer)) == ["documents"]
    model = tiny.model(vocab_size=17)
    model.lm_head = torch.nn.Linear(16, 17)
    assert len(own_kinds(model, tokenizer)) == 3
    model.lm_head.bias.data[16] = -12
    assert list(own_kinds(model, tokenizer)) == ["documents"]


def test_texts_grow_with_the_training_examples():
    model = tiny.model(max_position_embeddings=512)
    model.lm_head = torch.nn.Linear(16, 16)
    model.lm_head.bias.data[1] = -30
    short, long = (
        [len(text.split()) for text in everything(kind["documents"])]
        for kind in (own_kinds(model, tiny.tokenizer(), tokens=n) for n in (None, 120))
    )
    assert (max(short), max(long)) == (64, 128)
    assert len(long) < len(short)


def test_keep_adds_replaces_drops_and_sets_limits():
    model, tokenizer = tiny.model(), tiny.tokenizer(tiny.TEMPLATE)
    keep = {"documents": limpet.Keep(max_drift=0.2), "answers": ["a b"], "answer starts": None}
    own = own_kinds(model, tokenizer, keep | {"other": None}) | {"more": ["c d"]}
    assert list(own) == ["documents", "answers", "more"]
    assert own["documents"].max_drift == 0.2
    assert tiny.texts(own["answers"].examples + own["more"].examples) == ["a b <end>", "c d <end>"]
    assert own["answers"].private
    assert list(own | {"more": None}) == ["documents", "answers"]
    assert list(own_kinds(tiny.model("Bert", tiny.CLASSIFIER), tokenizer, ["a"])) == ["kept"]
    with pytest.raises(errors.BadValueError, match="'answer'"):
        own_kinds(model, tokenizer, {"answer": limpet.Keep(max_drift=0.1)})
    with pytest.raises(errors.BadTypeError, match="tokenizer"):
        own_kinds(model, None)


def test_the_base_writes_its_own_kinds_but_the_start_answers_the_callers_prompts():
    tokenizer, keep = tiny.tokenizer(), {"asked": [{"prompt": word} for word in "abcd"]}
    base = own_kinds(tiny.model(), tokenizer, keep)
    start, off = (
        own_kinds(tuned(tiny.model()), tokenizer, keep, reference=name)
        for name in ("start", "base")
    )
    assert everything(off["documents"]) == everything(base["documents"])
    assert everything(start["documents"]) != everything(base["documents"])
    assert [kind.reference for kind in off.values()] == ["base", "start"]
    answers = [tiny.texts(own["asked"].examples) for own in (off, start, base)]
    assert answers[0] == answers[1] != answers[2]
