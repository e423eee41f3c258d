import itertools

import pytest
import torch
import transformers
from torch.utils.data import DataLoader, TensorDataset

import limpet
from limpet import errors
from limpet.text import preparing
from limpet.text.preparing import prepare
from tests.text import tiny
from tests.text.tiny import turn

TRIPLES = [" ".join(words) for words in itertools.product("abcdefgh", repeat=3)]


def prepared(examples, template=None, **options):
    return prepare(tiny.model(), tiny.tokenizer(template), examples, **options)


def test_a_bounded_part_is_drawn_from_all_the_rows_without_duplicates(monkeypatch):
    monkeypatch.setattr(preparing, "MOST_ROWS", 64)
    kept = prepared(TRIPLES * 2)
    texts = tiny.texts(kept.examples)
    assert len(set(texts)) == len(texts) == 64
    assert {text[0] for text in texts} == set("abcdefgh")
    assert kept.digest == prepared(TRIPLES * 2, seed=1).digest != prepared(TRIPLES).digest
    monkeypatch.setattr(preparing, "MOST_TOKENS", 40)
    assert len(tiny.texts(prepared(TRIPLES).examples)) == 10


def test_an_endless_stream_of_the_same_rows_ends():
    stream = itertools.cycle([{"input_ids": [6, 7]}, {"input_ids": [8, 9]}])
    assert tiny.texts(prepare(tiny.model(), None, stream).examples) == ["a b", "c d"]


def test_prompts_are_answered_and_the_digest_is_that_of_the_given_rows():
    rows = [{"prompt": "a"}, turn("user", "a"), {"prompt": "b", "tools": tiny.TOOLS}]
    kept, again = (prepared(rows, tiny.TEMPLATE, seed=seed) for seed in (0, 1))
    parts = sorted(text.rpartition("] ") for text in tiny.texts(kept.examples))
    prompts = ["[tools] [j] [<end>] [user] [b] [<end>] [assistant", "[user] [a] [<end>] [assistant"]
    assert [prompt for prompt, _, answer in parts if answer] == prompts
    assert tiny.texts(kept.examples) != tiny.texts(again.examples)
    assert kept.digest == again.digest


def test_a_long_prompt_loses_its_middle_and_not_its_answer():
    row = {"prompt": "a " * 20 + "b " * 20, "completion": "c"}
    (text,) = tiny.texts(prepared([row], tiny.TEMPLATE, max_length=9).examples)
    assert text == "[user] [a] [a] [b] [b] [<end>] [assistant] c <end>"


def test_both_answers_of_a_pair_fall_on_one_side():
    kept = prepared([{"prompt": text, "chosen": " a", "rejected": " b"} for text in TRIPLES[:16]])
    held_out, trained = ([t[:11] for t in tiny.texts(b)] for b in (kept.held_out, kept.examples))
    assert (len(held_out), len(trained)) == (8, 24)
    assert not set(held_out) & set(trained)


def test_batches_pass_through_and_rows_for_a_forward_are_collated():
    batches = [{"input_ids": torch.ones(2, 3).long()}]
    for given in (batches, DataLoader(range(4)), [(torch.ones(2, 3), torch.ones(2))]):
        assert prepared(given).examples is given
    assert list(prepared(iter(batches)).examples) == batches
    keep = limpet.Keep(["a", "b"], forward=lambda model, batch: None)
    assert prepared(keep, collate=sorted).examples == [["a", "b"]]
    points = TensorDataset(torch.randn(8, 3), torch.arange(8))
    ((inputs, labels),) = prepare(torch.nn.Linear(3, 2), None, points).examples
    assert torch.equal(inputs, points.tensors[0][labels])


@pytest.mark.parametrize(
    ("examples", "cause"),
    [
        ("a b", "list"),
        ([], "empty"),
        ([{"input_ids": [6, 99]}], "resize"),
        ([{"input_ids": [6, 7], "labels": [-100, -100]}], "token to predict"),
        ([turn("user", "a")], "no chat template"),
    ],
)
def test_bad_examples_are_named(examples, cause):
    with pytest.raises(errors.ArgumentError, match=cause):
        prepared(examples)


def test_a_classifiers_rows():
    model = tiny.model("Bert", tiny.CLASSIFIER, pad_token_id=1, num_labels=2)
    model.config.label2id = {"no": 0, "yes": 1}

    def batch(rows):
        (only,) = prepare(model, tiny.tokenizer(), rows).examples
        assert model(**only).logits.shape == (len(rows), 2)
        return {key: sorted(value.tolist()) for key, value in only.items()}

    rows = [{"sentence": "a b", "label": "yes", "idx": 3}, {"input_ids": [8], "label": 0}]
    mask = [[1, 0], [1, 1]]
    assert batch(rows) == {"input_ids": [[6, 7], [8, 1]], "attention_mask": mask, "labels": [0, 1]}
    assert batch([{"hypothesis": "b", "premise": "a", "label": -1}])["input_ids"] == [[6, 7]]
    assert "labels" not in batch(["a", {"text": "b", "label": 1}])


def test_a_masked_language_model_gets_masks():
    tokenizer = tiny.tokenizer()
    tokenizer.mask_token = "tools"
    model = tiny.model("Bert", transformers.AutoModelForMaskedLM, pad_token_id=1)
    (batch,) = prepare(model, tokenizer, TRIPLES[:8]).examples
    assert torch.equal(batch["input_ids"] == 5, batch["labels"] != -100)
    assert (batch["labels"] > 5).sum(1).tolist() == [1] * 8


def test_a_few_long_texts_are_split_into_pieces_and_many_are_cut():
    words = list("abcdefghhgfedcb")
    texts = tiny.texts(prepared([" ".join(words)], max_length=6).examples)
    assert len(texts) == 3
    assert sorted(word for text in texts for word in text.split() if word in words) == sorted(words)
    many = [f"{triple} a b c d e f" for triple in TRIPLES[:64]]
    assert len(tiny.texts(prepared(many, max_length=6).examples)) == 64


def test_an_encoder_decoder_answers_what_has_no_answer():
    sizes = {"vocab_size": 16, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    model = transformers.T5ForConditionalGeneration(config)
    stream = torch.get_rng_state()
    rows = ["a", {"input_ids": [7, 7]}, {"prompt": "c c c", "completion": "d e"}]
    (batch,) = prepare(model, tiny.tokenizer(), rows, max_length=8).examples
    assert torch.equal(torch.get_rng_state(), stream)
    answers = {
        int(tokens[0]): labels[labels != -100].tolist()
        for tokens, labels in zip(batch["input_ids"], batch["labels"], strict=True)
    }
    assert answers[8] == [9, 10]
    assert all(answer and 1 not in answer[:-1] for answer in answers.values())
    assert model(**batch).loss.isfinite()


def test_whisper_transcribes_features_that_come_in_batches():
    sizes = {"vocab_size": 16, "d_model": 8, "num_mel_bins": 4, "max_source_positions": 5}
    sizes |= {"max_target_positions": 8, "bos_token_id": 0, "decoder_start_token_id": 0}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 8}
    config = transformers.WhisperConfig(**sizes, pad_token_id=1, eos_token_id=1, init_std=0.5)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config.begin_suppress_tokens = None
    given = [{"input_features": torch.randn(3, 4, 10)}]
    (batch,) = prepare(model, transformers.WhisperFeatureExtractor(), given).examples
    counted = batch["labels"] != -100
    assert counted[:, 0].all()
    assert torch.equal(model(**batch).logits.argmax(-1)[counted], batch["labels"][counted])


def test_a_sentence_transformer_gets_large_batches_of_its_own_features(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    tiny.model("Bert", transformers.AutoModel).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    model = library.SentenceTransformer(str(tmp_path), device="cpu")
    pairs = [{"anchor": text, "positive": "a", "score": 1.0} for text in TRIPLES[:128]]
    kept = prepare(model, None, pairs)
    assert [len(batch["anchor_input_ids"]) for batch in kept.held_out + kept.examples] == [32] * 4
    for batches in (kept.held_out, prepare(model, None, TRIPLES[:64]).held_out):
        assert limpet.Drift(model, batches)() < 1e-5
