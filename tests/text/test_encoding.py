import importlib.util
import json
import re
from pathlib import Path

import pytest

from limpet import errors
from limpet.text.chats import chat_format
from limpet.text.encoding import encode, examples_of
from tests.text import tiny
from tests.text.tiny import ids, turn

ASKED, ANSWERED = turn("user", "a"), turn("assistant", "b c")
CHAT = "[user] [a] [<end>] [assistant] b c <end>"
OTHER = "[user] [a] [<end>] [assistant] d <end>"
BLOCKS = "{% for block in m.content %}{{ block.text }}{% endfor %}"


def shown(row, template=tiny.TEMPLATE):
    examples = examples_of(tiny.tokenizer(template), row)
    return [tiny.shown(each["input_ids"], each["labels"]) for each in examples]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("a b", ["a b <end>"]),
        ({"text": "a b <end>", "messages": None, "id": 7}, ["a b <end>"]),
        (ASKED + ANSWERED, [CHAT]),
        ({"messages": (ASKED + ANSWERED) * 2, "tools": None}, [f"{CHAT} {CHAT}"]),
        ({"messages": turn("user", [{"type": "text", "text": "a"}]) + ANSWERED}, [CHAT]),
        (
            {"messages": ASKED + ANSWERED, "tools": json.dumps(tiny.TOOLS)},
            [f"[tools] [j] [<end>] {CHAT}"],
        ),
        (
            {"messages": ASKED + ANSWERED, "chat_template_kwargs": {"begin": "b", "x": None}},
            ["[user] [a] [<end>] [assistant] [b] c <end>"],
        ),
        ({"prompt": "a", "completion": "b c"}, [CHAT]),
        ({"prompt": "user a <end> assistant", "completion": " b c"}, [CHAT]),
        (
            {"prompt": ASKED + ANSWERED + ASKED, "completion": ANSWERED},
            [f"[user] [a] [<end>] [assistant] [b] [c] [<end>] {CHAT}"],
        ),
        ({"instruction": "a", "input": "", "output": "b c"}, [CHAT]),
        (
            {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b c"}]},
            [CHAT],
        ),
        ({"prompt": ASKED, "chosen": ANSWERED, "rejected": turn("assistant", "d")}, [CHAT, OTHER]),
        (
            {"prompt": "a", "chosen": ASKED + ANSWERED, "rejected": ASKED + turn("assistant", "d")},
            [CHAT, OTHER],
        ),
        ({"prompt_ids": [6], "chosen_ids": [7], "rejected_ids": [8]}, ["[a] b", "[a] c"]),
        ({"input_ids": ids("a b c"), "completion_mask": [0, 1, 1]}, ["[a] b c"]),
        ({"input_ids": ids("a b c d"), "seq_lengths": [2, 2]}, ["a b", "c d"]),
        ({"input_ids": ids("<end> a b"), "attention_mask": [0, 1, 1]}, ["a b"]),
        ({"input_ids": ids("a b <end> <end>"), "labels": [-100, 7, -100, -100]}, ["[a] b <end>"]),
    ],
)
def test_only_answers_have_labels(row, expected):
    assert shown(row) == expected


def test_pairs_without_a_template_and_templates_that_need_blocks():
    assert shown({"prompt": "a", "completion": " b"}, None) == ["[a] b <end>"]
    pair = {"chosen": "a b c", "rejected": "a b d"}
    assert shown(pair, None) == ["[a] [b] c <end>", "[a] [b] d <end>"]
    assert shown(ASKED + ANSWERED, tiny.TEMPLATE.replace("{{ m.content }}", BLOCKS)) == [CHAT]
    row, tokenizer = {"prompt": "a", "completion": " b c"}, tiny.tokenizer(tiny.TEMPLATE)
    assert encode(tokenizer, row, max_length=2, template=False)["labels"] == [-100, 7]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "a"}, "no answer"),
        ({"question": "a"}, "question"),
        ({"input_ids": [6, 7], "labels": [6]}, "one for each token"),
        (turn("user", [{"type": "image"}]) + ANSWERED, "image"),
        (2.5, "float"),
    ],
)
def test_a_bad_row_is_named(row, cause):
    with pytest.raises(errors.ArgumentError, match=cause):
        encode(tiny.tokenizer(tiny.TEMPLATE), row)


def real_templates():
    found = importlib.util.find_spec("trl")
    paths = Path(found.origin).parent.glob("chat_templates/*.jinja") if found else ()
    return sorted(path for path in paths if not re.search(r"training|_v\d+$", path.stem))


@pytest.mark.parametrize("path", real_templates()[::4], ids=lambda path: path.stem)
def test_real_templates(path):
    template = path.read_text(encoding="utf-8")
    special = set(re.findall(r"<[|｜][^<>\s]+>|<\w+\|>|<\w+_of_\w+>|\[/?INST\]|</s>", template))
    tokenizer = tiny.english_tokenizer(template, sorted(special))
    chat = turn("user", "Question one") + turn("assistant", "Reply one")
    chat += turn("user", "Question two") + turn("assistant", "Reply two")
    example = encode(tokenizer, chat)
    whole = tokenizer.decode(example["input_ids"])
    labelled = tokenizer.decode([label for label in example["labels"] if label != -100])
    assert re.findall(r"Question|Reply", whole) == ["Question", "Reply"] * 2
    assert re.findall(r"Question|Reply \w+", labelled) == ["Reply one", "Reply two"]
    ends = chat_format(tokenizer).turn_ends
    assert ends & set(example["labels"])
