"""The kind `"documents"`: plain text, without a chat template."""

from collections.abc import Iterator
from itertools import cycle, islice

from limpet.errors import BadValueError
from limpet.text import models
from limpet.text.chats import chat_format
from limpet.text.encoding import opened
from limpet.text.shipped import halves, shipped
from limpet.text.writer import Sides, Writer

_SOURCES = ("prose", "token", "code", "token", "languages", "prose", "token", "start")
_SOURCES_WITHOUT_OPENINGS = ("start", "token", "start", "start and token")
_LENGTHS = (1, 0.5, 1, 1, 0.375, 1, 0.75)  # a count that shares no factor with the sources'
_LEAST_WRITTEN = 8


def write_documents(writer: Writer, counts: tuple[int, int], tokens: int) -> Sides:
    """A shipped opening counts too, for it is text of the kind that people write."""
    lists = shipped("documents", writer.tokenizer)
    parts = {name: halves(texts, writer.draws) for name, texts in lists.items()}
    prompts = [
        prompt
        for side, count in enumerate(counts)
        for prompt in islice(_prompts(writer, {n: p[side] for n, p in parts.items()}), count)
    ]
    lengths = [
        max(_LEAST_WRITTEN, round(share * tokens) - len(prompt))
        for prompt, share in zip(prompts, cycle(_LENGTHS))
    ]
    texts = [a + b for a, b in zip(prompts, writer.write(prompts, lengths), strict=True)]
    examples = [{"input_ids": text, "labels": text} for text in texts]
    return examples[: counts[0]], examples[counts[0] :]


def _prompts(writer: Writer, openings: dict[str, list[str]]) -> Iterator[list[int]]:
    start = models.start_token(writer.model, writer.tokenizer)
    texts = {name: cycle(each) for name, each in openings.items() if each}
    begins_chats = bool(texts) and _begins_turns(writer, start)
    for source in cycle(_SOURCES if texts else _SOURCES_WITHOUT_OPENINGS):
        if source in texts:
            yield opened(writer.tokenizer, next(texts[source]))[: writer.context // 2]
        elif source == "start" and not begins_chats:
            yield [start]
        elif source == "start and token":
            yield [start, writer.random_token()]
        else:
            yield writer.random_start()


def _begins_turns(writer: Writer, token: int) -> bool:
    """From such a token, the model would write its template."""
    try:
        return token in chat_format(writer.tokenizer).around_request({})[1]
    except BadValueError:  # there is no template that works
        return False
