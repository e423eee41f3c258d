import logging
import tracemalloc
from collections import Counter

import pytest

from limpet.cli.examples import Sample, Shuffled
from limpet.cli.training import _Epochs
from limpet.errors import BadValueError
from tests.cli.files import chats, pairs, write_lines
from tests.integrations import tiny_language as tiny

TOKENIZER = tiny.tokenizer(chat=True)


def shuffled(values, seed=0, most=None):
    sample = Shuffled(seed, most)
    for value in values:
        sample.add(value)
    return sample


def test_every_ordered_sample_is_as_likely():
    counts = Counter(tuple(shuffled(range(4), seed, most=2)) for seed in range(1200))
    assert len(counts) == 4 * 3
    assert all(65 < count < 135 for count in counts.values())


def test_each_epoch_reads_every_example_in_an_order_of_its_own():
    read = list(_Epochs(shuffled(range(12)), 36))
    epochs = [tuple(read[start : start + 12]) for start in (0, 12, 24)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(12))] * 3
    assert len(set(epochs)) == 3


def test_all_the_rows_of_a_file_are_held_outside_memory(tmp_path):
    file = write_lines(tmp_path / "large.jsonl", [{"text": "a b " * 2000}] * 300)
    tracemalloc.start()
    sample = Sample(file, None, 0)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(sample._rows) == 300
    assert peak < file.stat().st_size / 10


def test_pairs_and_chats_give_the_same_tokens(tmp_path):
    files = [write_lines(tmp_path / f"{form.__name__}.jsonl", form()) for form in (pairs, chats)]
    assert len({Sample(file, None, 0).split(TOKENIZER, 24).digest for file in files}) == 1


def test_no_copy_of_a_held_out_example_is_trained_on(tmp_path):
    split = Sample(write_lines(tmp_path / "a.jsonl", pairs() * 3), None, 0).split(TOKENIZER, 24)
    assert (len(split.held_out), len(split.train)) == (4, 3 * 44)
    assert not any(example in split.held_out for example in split.train)


def test_a_plain_text_is_cut_into_pieces_with_one_end(tmp_path):
    (tmp_path / "book.txt").write_text("b c d\n" * 20_000)
    pieces = list(Sample(tmp_path / "book.txt", None, 0).tokenised(TOKENIZER, 1000))
    counts = Counter(token for piece in pieces for token in piece["input_ids"])
    assert max(len(piece["input_ids"]) for piece in pieces) == 1000
    assert [counts[tiny.WORDS.index(word)] for word in ("b", "d", "<end>")] == [20_000, 20_000, 1]


def test_cut_examples_are_counted_and_no_answer_at_all_is_refused(tmp_path, caplog):
    rows = [{"prompt": "a " * n, "completion": "b b b b"} for n in (1, 2, 5, 6, 7, 20)]
    sample = Sample(write_lines(tmp_path / "long.jsonl", rows), None, 0)
    with caplog.at_level(logging.INFO, "limpet"):
        assert len(sample.tokenised(TOKENIZER, 13)) == 5
    assert "4 were cut at --max-length 13, and 1 had no answer left" in caplog.text
    with pytest.raises(BadValueError, match=r"long\.jsonl has any of its answer left"):
        sample.tokenised(TOKENIZER, 6)
