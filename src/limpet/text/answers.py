"""The kinds `"answers"` and `"answer starts"`: what a chat model replies, and how it begins."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from limpet.distributed.processes import Processes
from limpet.errors import BadValueError
from limpet.text import models, requests
from limpet.text.chats import IGNORED, chat_format, turn
from limpet.text.encoding import Example, answered, extended
from limpet.text.requests import Lists
from limpet.text.shipped import shipped
from limpet.text.writer import Sides, Writer

_THOUGHT_MARKERS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
    "<|channel>": "<channel|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel|>": "<|end|><|start|>assistant<|channel|>final<|message|>",
}
_SHORT_THOUGHT = 8
_OPENING_OF_A_THOUGHT = 3
"""Its marker, the white space that tells whether it is empty, and its first word."""
_REQUESTS_TO_TRY = 8
_UNLEARNED = 0.003
"""The end token's highest probability, over the likeliest token's mean probability."""


def can_chat(writer: Writer, options: Mapping[str, Any]) -> bool:
    """False for a base model that only ships a template: it never writes a turn's end token.

    A limit on such a model's answers would keep it from learning to chat.
    """
    chat = chat_format(writer.tokenizer)
    before, after = chat.around_request(options)
    ends = sorted(chat.turn_ends)
    if any(token >= models.vocabulary_size(writer.model) for token in before + after + ends):
        return False
    if len(before + after) + 4 > writer.context:
        raise BadValueError(
            f"The chat template takes {len(before + after)} tokens of the model's context of "
            f"{writer.context}, and leaves no room to answer. Give fewer `tools`, or pass "
            '`keep={"answers": None, "answer starts": None}`.'
        )
    if not ends or not all(map(chat.is_special, ends)):  # a base model can follow plain words
        return True
    for tokens, length in _short_answers(writer, options):
        probabilities = writer.logits(tokens, length).softmax(-1)
        ratio = probabilities[:, ends].max() / probabilities.amax(-1).mean()
        if Processes(writer.group).gather(float(ratio))[0] > _UNLEARNED:
            return True
    return False


def write_answers(
    writer: Writer,
    lists: Sequence[Lists],
    counts: tuple[int, int],
    tokens: int,
    options: Mapping[str, Any],
) -> Sides:
    """A short request leaves room for a longer answer, so that more of them reach their end."""
    held_out, trained = _prompts(writer, lists, counts, requests.ANSWERS, options, spare=tokens)
    prompts = held_out + trained
    shortest = min(map(len, prompts), default=0)
    lengths = [max(tokens // 2, tokens * 5 // 4 + shortest - len(prompt)) for prompt in prompts]
    texts = [answered(prompt, []) for prompt in prompts]
    if closing := _end_of_thought(writer, prompts, options):
        texts = _thoughts(writer, prompts, [length // 3 for length in lengths], closing)
        lengths = [length - length // 3 for length in lengths]
    written = _continued(writer, texts, lengths)
    texts = [extended(text, more) for text, more in zip(texts, written, strict=True)]
    return texts[: len(held_out)], texts[len(held_out) :]


def write_starts(
    writer: Writer, lists: Sequence[Lists], counts: tuple[int, int], options: Mapping[str, Any]
) -> Sides:
    """Only the first token counts. For a thinking model, so does the first after its thought."""
    held_out, trained = _prompts(writer, lists, counts, requests.STARTS, options, spare=1)
    prompts = held_out + trained
    texts = [answered(prompt, []) for prompt in prompts]
    if closing := _end_of_thought(writer, prompts, options):
        texts = _thoughts(writer, prompts, [_SHORT_THOUGHT] * len(prompts), closing)
        for text, prompt in zip(texts, prompts, strict=True):
            counted = text["labels"][: len(prompt) + _OPENING_OF_A_THOUGHT]
            text["labels"] = counted + [IGNORED] * (len(text["labels"]) - len(counted))
    written = _continued(writer, texts, [2 if closing else 1] * len(texts))
    visible = chat_format(writer.tokenizer).visible
    starts = [more[:1] if visible(more[:1]) else more for more in written]
    texts = [extended(text, start) for text, start in zip(texts, starts, strict=True)]
    return texts[: len(held_out)], texts[len(held_out) :]


def _short_answers(writer: Writer, options: Mapping[str, Any]) -> Iterator[tuple[list[int], int]]:
    """Chats, and the lengths of their answers: shipped ones that are complete, then the model's."""
    chat = chat_format(writer.tokenizer)
    for exchange in shipped("requests", writer.tokenizer).get("exchanges", [])[:_REQUESTS_TO_TRY]:
        request, answer = exchange.split(" => ")
        prompt = chat.render(turn("user", request), prompt=True, options=options)
        tokens = prompt + writer.tokenizer(answer, add_special_tokens=False)["input_ids"]
        if len(tokens) <= writer.context:
            yield tokens, len(tokens) - len(prompt)
    before, after = chat.around_request(options)
    prompts = [
        [*before, *(writer.random_token() for _ in range(3)), *after]
        for _ in range(_REQUESTS_TO_TRY)
    ]
    for prompt, written in zip(prompts, writer.write(prompts, [32] * len(prompts)), strict=True):
        yield prompt + written[:-1], len(written)


def _prompts(
    writer: Writer,
    lists: Sequence[Lists],
    counts: tuple[int, int],
    sources: tuple[str, ...],
    options: Mapping[str, Any],
    spare: int,
) -> list[list[list[int]]]:
    """Distinct ones for each side. They leave `spare` tokens, or half of what the template does."""
    template = sum(map(len, chat_format(writer.tokenizer).around_request(options)))
    most = writer.context - min(spare, (writer.context - template) // 2)
    seen: set[tuple[int, ...]] = set()
    sides: list[list[list[int]]] = []
    for own, count in zip(lists, counts, strict=True):
        sides.append([])
        for messages in islice(requests.chats(own, sources, writer.draws), 3 * count):
            prompt = requests.rendered(writer, messages, options, most)
            if prompt and tuple(prompt) not in seen:
                seen.add(tuple(prompt))
                sides[-1].append(prompt)
            if len(sides[-1]) == count:
                break
    return sides


def _continued(writer: Writer, texts: list[Example], lengths: list[int]) -> list[list[int]]:
    ends = chat_format(writer.tokenizer).turn_ends | models.end_tokens(
        writer.model, writer.tokenizer
    )
    pairs = zip(texts, lengths, strict=True)
    lengths = [0 if text["labels"][-1] in ends else length for text, length in pairs]
    return writer.write([text["input_ids"] for text in texts], lengths, ends)


def _end_of_thought(
    writer: Writer, prompts: list[list[int]], options: Mapping[str, Any]
) -> list[int]:
    """The tokens that close a thought, if nearly all answers begin by opening one or close one."""
    tokenizer = writer.tokenizer
    tokens = chat_format(tokenizer).around_request(options)[1]
    header, template = (
        writer.text(tokens, special=True),
        str(getattr(tokenizer, "chat_template", "")),
    )
    vocabulary = tokenizer.get_vocab()
    markers = {
        opening: closing
        for opening, closing in _THOUGHT_MARKERS.items()
        if (opening in template or closing in template or closing in vocabulary)
        and closing not in header
    }
    tried = prompts[: _REQUESTS_TO_TRY * bool(markers)]
    written = writer.write(tried, [2 * _SHORT_THOUGHT] * len(tried))
    starts = [writer.text(tokens + each[:_OPENING_OF_A_THOUGHT], special=True) for each in written]
    wholes = [writer.text(each, special=True) for each in written]
    for opening, closing in markers.items():
        count = sum(opening in s or closing in w for s, w in zip(starts, wholes, strict=True))
        if 4 * count > 3 * len(tried):
            return list(tokenizer(closing, add_special_tokens=False)["input_ids"])
    return []


def _thoughts(
    writer: Writer, prompts: list[list[int]], lengths: list[int], closing: list[int]
) -> list[Example]:
    """A thought that is too long is closed for the model, with tokens that have no label."""
    rooms = [(writer.context - len(prompt) - len(closing)) // 2 for prompt in prompts]
    written = writer.write(
        prompts, list(map(min, lengths, rooms)), closing[-1:] * (len(closing) == 1)
    )
    texts = []
    for prompt, thought, room in zip(prompts, written, rooms, strict=True):
        places = range(len(closing), len(thought) + 1)
        end = next((i for i in places if thought[i - len(closing) : i] == closing), None)
        text = answered(prompt, thought[:end])
        texts.append(text if end or room < 1 else extended(text, closing, counted=False))
    return texts
