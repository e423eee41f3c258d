"""Varied chats for a model to answer: shipped requests, its own, and its documents pasted in."""

import random
import re
from collections.abc import Iterator, Mapping
from itertools import cycle
from typing import Any

from limpet.text import models
from limpet.text.chats import Message, chat_format, turn
from limpet.text.shipped import halves, shipped
from limpet.text.writer import Sides, Writer

Lists = dict[str, list[str]]

STARTS = (
    *("requests", "social", "tasks", "requests", "pasted", "invented", "requests", "brief"),
    *("second turn", "requests", "tasks", "social", "pasted", "requests", "system", "invented"),
)
ANSWERS = (
    *("brief", "requests", "social", "tasks", "second turn", "brief"),
    *("pasted", "requests", "social", "system", "brief", "invented"),
)
"""Where the requests of each kind come from, in turn."""

_VARIED_SHARE = 0.3
_LOWER_CASE_SHARE = 0.1
_INVENTED_TOKENS = 20
_INVENTED_SHARE = 1 / 8
_SHARED_LISTS = ("systems", "variations")  # they frame a request, and are none themselves


def request_lists(
    writer: Writer, documents: Sides, count: int, options: Mapping[str, Any]
) -> tuple[Lists, Lists]:
    """For `count` chats in all. The held-out lists and those for training share no request."""
    lists = shipped("requests", writer.tokenizer)
    wanted = round(count * (_INVENTED_SHARE if lists else 1.5))
    lists["invented"] = _invented(writer, wanted, options)
    sides: tuple[Lists, Lists] = ({}, {})
    for name, texts in lists.items():
        parts = (texts, texts) if name in _SHARED_LISTS else halves(texts, writer.draws)
        sides[0][name], sides[1][name] = parts
    for side, examples in zip(sides, documents, strict=True):
        side["documents"] = [writer.text(example["input_ids"]).strip() for example in examples]
    return sides


def chats(lists: Lists, sources: tuple[str, ...], draws: random.Random) -> Iterator[list[Message]]:
    """Without end. Where a shipped list is missing, the model's own requests stand in."""
    streams = {name: cycle(draws.sample(each, len(each))) for name, each in lists.items() if each}

    def take(name: str) -> str:
        return next(streams.get(name) or streams.get("invented") or streams["documents"])

    def varied(request: str) -> str:
        if "variations" in streams and draws.random() < _VARIED_SHARE:
            request = take("variations").replace("{}", request)
        return request.lower().rstrip("?.!") if draws.random() < _LOWER_CASE_SHARE else request

    for source in cycle(sources):
        if source == "pasted" and "instructions" in streams:
            instruction = take("instructions")
            form = instruction if "{}" in instruction else instruction + "\n\n{}"
            yield turn("user", form.replace("{}", take("documents")))
        elif source == "second turn":
            request, _, answer = take("exchanges").partition(" => ")
            follow_up = take(draws.choice(["follow_ups", "follow_ups", "social", "brief"]))
            history = turn("user", request) + turn("assistant", answer or take("documents"))
            yield history + turn("user", follow_up)
        elif source == "system":
            request = take(draws.choice(["requests", "brief", "social"]))
            yield turn("system", take("systems")) + turn("user", request)
        elif source in ("requests", "tasks", "brief") and source in streams:
            yield turn("user", varied(take(source)))
        else:
            yield turn("user", take(source))


def rendered(
    writer: Writer, messages: list[Message], options: Mapping[str, Any], most: int
) -> list[int] | None:
    """In at most `most` tokens: earlier turns go first, and then the request's last words."""
    chat = chat_format(writer.tokenizer)
    messages = [each for each in messages if each["role"] != "system" or chat.takes_system]
    while len(tokens := chat.render(messages, prompt=True, options=options)) > most:
        words = messages[-1]["content"].split(" ")
        if len(messages) > 1:
            messages = messages[-1:]
        elif len(words) > 1:
            messages = turn("user", " ".join(words[: len(words) * 2 // 3]))
        else:
            return None
    return tokens


def _invented(writer: Writer, count: int, options: Mapping[str, Any]) -> list[str]:
    """The model writes the user's turn. Left alone it begins most alike, so some get a token."""
    before, after = chat_format(writer.tokenizer).around_request(options)
    before = before or [models.start_token(writer.model, writer.tokenizer)]
    starts = [[writer.random_token()] if i % 3 == 0 else [] for i in range(count)]
    length = min(_INVENTED_TOKENS, (writer.context - len(before) - len(after)) // 2)
    ends = chat_format(writer.tokenizer).visible(after)[:1]
    written = writer.write([before + start for start in starts], [length] * count, ends)
    texts = (
        writer.text([token for token in start + more if token not in ends]).strip()
        for start, more in zip(starts, written, strict=True)
    )
    whole_sentences = (re.sub(r"(?<=[.?!])\s[^.?!]*$", "", text) for text in texts)
    return [text for text in dict.fromkeys(whole_sentences) if text]
