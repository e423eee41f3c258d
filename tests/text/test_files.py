import csv
import io
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from limpet.errors import LimpetError
from limpet.text.files import MAX_ROW_CHARACTERS, read_rows

PAIRS = [
    {"prompt": 'Où est le "café", s\'il vous plaît?', "completion": "NA"},
    {"prompt": "Two\nlines; and more", "completion": "007"},
    {"prompt": "2024-01-01", "completion": "null"},
    {"prompt": "[1, 2]", "completion": " 1.50"},
]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        file = tmp_path / name
        if isinstance(content, list):
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(content), file)
        else:
            file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return [row.example for row in read_rows(file, **options)]

    return read


SHOUTED = [{" Prompt": row["prompt"], "COMPLETION": row["completion"], "id": 1} for row in PAIRS]
SAVED = {
    "lines.jsonl": as_lines(PAIRS),
    "windows.JSONL": "\ufeff\r\n" + as_lines(SHOUTED).replace("\n", "\r\n\r\n"),
    "list.json": "\ufeff" + json.dumps(PAIRS, indent=1, ensure_ascii=False),
    "lines.json": as_lines(PAIRS),
    "plain.csv": as_csv(PAIRS),
    "excel.csv": "\ufeff;;\r\n" + as_csv(SHOUTED, delimiter=";") + ";;\r\n\r\n",
    "announced.csv": "sep=;\r\n" + as_csv(PAIRS, delimiter=";"),
    "crlf.csv": as_csv(PAIRS, lineterminator="\n", quoting=csv.QUOTE_ALL).replace("\n", "\r\n"),
    "joined.csv": as_csv(PAIRS[:2]) + as_csv(PAIRS[2:]),
    "tabs.tsv": as_csv(PAIRS, delimiter="\t"),
    "table.parquet": SHOUTED,
    "alpaca.csv": as_csv(
        [{"instruction": p["prompt"], "input": "", "output": p["completion"]} for p in PAIRS]
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_format_gives_the_same_examples(read, name):
    assert read(name, SAVED[name]) == PAIRS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("json.csv", as_csv([{"messages": json.dumps(CHAT)}])),
        ("pandas.csv", as_csv([{"messages": repr(CHAT)}])),
        ("repeated.jsonl", as_lines([{"prompt": "Hi", "messages": CHAT}])),
        ("nulls.parquet", [{"messages": [m | {"name": None} for m in CHAT], "text": None}]),
        (
            "sharegpt.json",
            '[{"conversations": [{"from": "human", "value": "Hi"}, '
            '{"from": "gpt", "value": "Hello"}]}]',
        ),
    ],
)
def test_every_form_of_a_chat_gives_the_same_messages(read, name, content):
    assert read(name, content) == [{"messages": CHAT}]


def test_the_parts_of_a_row_reach_the_example(read):
    system = {"role": "system", "content": "Be brief"}
    rows = [
        {"instruction": "Add", "input": "1 1", "output": 2, "text": "### Add 1 1 ### 2"},
        {"system": "Be brief", "prompt": "Hi", "completion": "Hello"},
        {"prompt": json.dumps(CHAT[:1]), "completion": CHAT[1:], "tools": '[{"name": "f"}]'},
        {"prompt": "Hi"},
    ]
    assert read("rows.jsonl", as_lines(rows), answers=False) == [
        {"prompt": "Add\n\n1 1", "completion": "2"},
        {"prompt": [system, CHAT[0]], "completion": CHAT[1:]},
        {"prompt": CHAT[:1], "completion": CHAT[1:], "tools": [{"name": "f"}]},
        {"prompt": "Hi"},
    ]


def test_one_column_needs_no_separator(read):
    assert read("one.csv", 'text\nat; last\n"a, b"\n') == [{"text": "at; last"}, {"text": "a, b"}]


def test_a_plain_file_is_one_text(read, tmp_path):
    text = "".join(f"line {n}\n" for n in range(30_000))
    blocks = read("book.txt", "\ufeff" + text.replace("\n", "\r\n"))
    assert "".join(block["text"] for block in blocks) == text.rstrip()
    continued = [row.continued for row in read_rows(tmp_path / "book.txt")]
    assert continued == [True] * 4 + [False]


GOOD, LARGE = '{"text": "a"}', "a" * (MAX_ROW_CHARACTERS + 1)
BROKEN = {
    "cut.jsonl": (f'{GOOD}\n\n{{"text": "a', "row 3: Expected one JSON object on each line"),
    "list.jsonl": (f"{GOOD}\n[1]", "row 2: Expected a JSON object"),
    "both.jsonl": (as_lines([{"text": "a", "messages": CHAT}]), "row 1: .* `messages` and `text`"),
    "twice.csv": ("text,Text\na,b", "row 2: Expected one column `text`"),
    "other.csv": ("question,answer\na,b", "row 1: Expected the columns .* 'question'"),
    "unanswered.csv": ("prompt,completion\na,b\nc,", "row 3: Expected an answer"),
    "unasked.csv": ("prompt,completion\n,b", "row 2: Only `completion` is filled in"),
    "more.csv": ("prompt,completion\na,b\na,b,c", "row 3: Expected 2 cells"),
    "fewer.csv": ("id,text,note\n1,a", "row 2: Expected 3 cells"),
    "quote.csv": ('text\na\n"b\nc\n', "row 3: Expected each quoted cell to end"),
    "numpy.csv": ("prompt,completion\n[{'role': 'user'} {}],b", "row 2: .* a list in JSON"),
    "role.jsonl": ('{"messages": [{"role": "me", "content": "a"}]}', "row 1: .* found 'me'"),
    "nested.jsonl": ('{"text": ["a"]}', "row 1: Expected `text` to be text"),
    "half.jsonl": ('{"text": "\\ud83d"}', "row 1: .* surrogate"),
    "latin.csv": ("text\na\ncafé".encode("latin-1"), "row 3: Expected text in UTF-8"),
    "wide.txt": ("a b".encode("utf-16-le"), "row 1: Expected text in UTF-8"),
    "cut.json": (f'[{GOOD}, {{"text": ', "row 2: Expected a list of JSON objects"),
    "page.parquet": ("<html>", "Expected a whole Parquet file"),
    "header.csv": ("text\n\n", "holds no examples"),
    "sheet.xlsx": ("", "must end in .jsonl"),
    "large.jsonl": (f'{GOOD}\n{{"text": "{LARGE}"}}', "row 2: .* at most 1,000,000 characters"),
    "large.json": (f'[{GOOD}, {{"text": "{LARGE}"}}]', "row 2: .* at most 1,000,000 characters"),
    "large.csv": ('text\n"' + f"{LARGE[:999]}\n" * 1001, "row 2: .* at most 1,000,000 characters"),
    "large.parquet": ([{"text": LARGE}], "row 1: .* at most 1,000,000 characters"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_an_error_names_the_file_the_row_and_what_was_expected(read, name):
    content, message = BROKEN[name]
    with pytest.raises(LimpetError, match=f"{name}.*{message}"):
        read(name, content)


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "txt"])
def test_a_file_is_never_held_whole(tmp_path, suffix):
    rows = [{"text": "word " * 2000}] * 500
    file = tmp_path / f"large.{suffix}"
    file.write_text({"json": json.dumps, "csv": as_csv}.get(suffix, as_lines)(rows))
    next(read_rows(file))  # imports
    tracemalloc.start()
    characters = sum(len(row.example["text"]) for row in read_rows(file))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1_000_000 < 5_000_000 <= characters
