"""Examples as people have them, as batches that a limit can keep."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from limpet.distributed.processes import Processes
from limpet.errors import BadValueError
from limpet.limit.keep import Keep
from limpet.text import features, models, reading
from limpet.text.chats import IGNORED, chat_format, has_template
from limpet.text.encoding import Example, answered, batched, examples_of
from limpet.text.writer import Writer
from limpet.weights.base_model import as_reference

MOST_ROWS, MOST_TOKENS, MOST_PROMPTS = 1024, 2**18, 256
LONGEST_TEXT, LONGEST_ANSWER = 4096, 96
_HELD_OUT_SHARE = 4
_FEW_TEXTS = 64

Collate = Callable[[list[Any]], Any]
_log = logging.getLogger("limpet")


def prepare(
    model: nn.Module,
    tokenizer: Any,
    examples: Any,
    *,
    collate: Collate | None = None,
    max_length: int | None = None,
    template: bool = True,
    seed: int = 0,
    group: Any = None,
) -> Keep:
    """A `Keep` of batches, from a bounded part of the examples without their duplicates.

    Args:
        model: It writes the answers to prompts that have none.
        tokenizer: Its tokenizer, processor or feature extractor. None will do for rows of tokens.
        examples: Strings, chats, prompts or rows, in a list, a data set or a stream, or a `Keep`
            of them. Batches pass through as they are.
        collate: Makes a batch of rows that limpet cannot read, or that are for a `forward=`.
        max_length: The most tokens in an example.
        template: Whether prompts that are strings get the chat template, if there is one.
        seed: For the answers.
        group: Its processes all call this, share the writing, and get the first one's texts.
    """
    keep = examples if isinstance(examples, Keep) else Keep(examples)
    processes, digest = Processes(group), hashlib.sha256()
    max_length = min(max_length or LONGEST_TEXT, models.context_length(model))
    text = models.text_tokenizer(tokenizer)

    def prepared(given: Any) -> tuple[Any, Any]:
        """The batches, and those that must be held out together, if any."""
        if isinstance(given, DataLoader) and not models.is_encoder_decoder(model):
            return given, None
        first, given = reading.peeked(given)
        if reading.holds_batches(given, first):
            if keep.forward or not features.lacks_answers(model, first):
                return given, None
            given = features.rows_of(given)
        rows = reading.distinct_rows(given, digest)
        if keep.forward and collate:
            return features.collated(model, rows, collate), None
        writer = Writer(model, text, seed, group)
        if not models.is_causal(model) or features.holds_media(first):
            with as_reference(model, keep.reference):
                return features.batches(writer, tokenizer, rows, collate, max_length), None
        encoded = (examples_of(text, row, template=template) for row in rows)
        groups = processes.gather(_bounded(model, encoded, max_length))[0]
        if prompts := [e for each in groups for e in each if "labels" not in e]:
            with as_reference(model, keep.reference):
                _answer(writer, prompts, max_length)
        return _split(groups, models.padding_token(model, text), keep.held_out is None)

    with processes.all_or_none():
        batches, held_out = prepared(keep.examples)
        was_read = digest.digest() != hashlib.sha256().digest()
        if keep.held_out is not None:
            held_out = prepared(keep.held_out)[0]
        elif was_read and models.is_sentence_transformer(model) and len(batches) > 1:
            cut = max(1, len(batches) // _HELD_OUT_SHARE)  # whole batches, which must stay large
            batches, held_out = batches[cut:], batches[:cut]
    return replace(
        keep,
        examples=batches,
        held_out=held_out,
        digest=keep.digest or (digest.hexdigest() if was_read else None),
        decode=keep.decode or (None if text is None else partial(models.token_texts, text)),
    )


def _bounded(
    model: nn.Module, rows: Iterable[list[Example]], max_length: int
) -> list[list[Example]]:
    """Distinct examples with something to predict, in groups that share their prompt."""
    groups: dict[tuple[int, ...], list[Example]] = {}
    count = tokens = prompts = 0
    size = models.vocabulary_size(model)
    for example in _fitted(_with_pieces(rows, max_length), max_length):
        ids, labels = example["input_ids"], example.get("labels")
        if not 0 <= min(ids) <= max(ids) < size:
            raise BadValueError(
                f"An example holds tokens from {min(ids)} to {max(ids)}, but the model has "
                f"{size}. Use its own tokenizer, or resize its embeddings."
            )
        start = _first_label(example)
        siblings = groups.setdefault(tuple(ids[:start] if start > 1 else ids), [])
        if all(ids != other["input_ids"] for other in siblings):
            siblings.append(example)
            count, tokens, prompts = count + 1, tokens + len(ids), prompts + (labels is None)
        if count >= MOST_ROWS or tokens >= MOST_TOKENS or prompts >= MOST_PROMPTS:
            break
    if not groups:
        raise BadValueError(
            "None of the examples to keep has a token to predict: they are empty, or all their "
            "labels are -100."
        )
    return list(groups.values())


def _with_pieces(rows: Iterable[list[Example]], max_length: int) -> Iterator[Example]:
    """The examples and, if they are few, the further pieces of each long plain text."""
    examples = chain.from_iterable(rows)
    first = list(islice(examples, _FEW_TEXTS))
    yield from chain(first, examples)
    texts = [each for each in first if len(first) < _FEW_TEXTS and _first_label(each) == 1]
    longest = max((len(text["input_ids"]) for text in texts), default=0)
    for start in range(max_length, longest, max_length):
        for text in texts:
            yield {key: row[start : start + max_length] for key, row in text.items()}


def _fitted(examples: Iterable[Example], max_length: int) -> Iterator[Example]:
    """A long prompt loses its middle, so that the template stays and the answer has room."""
    for example in examples:
        start, size = _first_label(example), len(example["input_ids"])
        answer = size - start if "labels" in example else LONGEST_ANSWER
        room = max(1, max_length - min(answer, max(1, max_length // 4)))
        head, tail = room // 2, room // 2 + max(0, start - room)
        if size and answer:
            yield {key: (row[:head] + row[tail:])[:max_length] for key, row in example.items()}


def _first_label(example: Example) -> int:
    labels = example.get("labels", ())
    places = (i for i in range(1, len(labels)) if labels[i] != IGNORED)
    return next(places, len(example["input_ids"]))


def _answer(writer: Writer, prompts: list[Example], max_length: int) -> None:
    _log.info("Writing the answers to %d prompts", len(prompts))
    ends = chat_format(writer.tokenizer).turn_ends if has_template(writer.tokenizer) else ()
    given = [prompt["input_ids"] for prompt in prompts]
    lengths = [min(LONGEST_ANSWER, max_length - len(tokens)) for tokens in given]
    for prompt, answer in zip(prompts, writer.write(given, lengths, ends), strict=True):
        prompt.update(answered(prompt["input_ids"], answer))


def _split(groups: list[list[Example]], padding: int, may_hold_out: bool) -> tuple[Any, Any]:
    """The limit sets rows aside by itself, which would part two answers to one prompt."""

    def batches(chosen: list[list[Example]]) -> Any:
        return batched([example for group in chosen for example in group], padding)

    cut = len(groups) // _HELD_OUT_SHARE
    if not (may_hold_out and cut and any(len(group) > 1 for group in groups)):
        return batches(groups), None
    return batches(groups[cut:]), batches(groups[:cut])
