"""A language model's own kinds, and those that the caller adds."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from torch import nn

from limpet.distributed.fsdp import Sharding
from limpet.errors import BadValueError
from limpet.limit.keep import Keep, as_kinds
from limpet.support.arguments import check_choice, check_count
from limpet.text import answers, models
from limpet.text.chats import IGNORED, chat_format, has_template, template_options
from limpet.text.documents import write_documents
from limpet.text.encoding import Example, batched
from limpet.text.preparing import prepare
from limpet.text.requests import Lists, request_lists
from limpet.text.text_cache import TextCache
from limpet.text.writer import Sides, Writer
from limpet.weights.base_model import as_reference

SIZES = {
    # The held-out texts, and those to train on for each planned step.
    "documents": (48, 1.0),
    "answers": (24, 0.5),
    "answer starts": (128, 3.0),
}
FEWEST_STEPS, MOST_STEPS = 60, 960
"""Steps and tokens are rounded to these times a power of two, so that runs can share a cache."""
FEWEST_TOKENS, MOST_TOKENS = 64, 4096

_log = logging.getLogger("limpet")


class Kinds(dict[str, Keep]):
    """Its `|` takes examples as `own_kinds` takes `keep`."""

    def __init__(self, kinds: Mapping[str, Keep], prepared: Callable[[Any], Keep]) -> None:
        super().__init__(kinds)
        self._prepared = prepared

    def __or__(self, keep: Any) -> "Kinds":  # type: ignore[override]
        dropped = (
            [n for n, kind in keep.items() if kind is None] if isinstance(keep, Mapping) else []
        )
        kinds = {name: kind for name, kind in self.items() if name not in dropped}
        for name, kind in as_kinds(keep).items():
            if kind.examples is not None:
                kinds[name] = self._prepared(kind)
            elif name in kinds:
                kinds[name] = replace(kinds[name], max_drift=kind.max_drift)
            else:
                raise BadValueError(
                    f"The kind {name!r} has no examples, and is none of the model's own, which "
                    f"are {list(kinds)}. Give it examples, as in `Keep(rows, max_drift=0.01)`."
                )
        return Kinds(kinds, self._prepared)

    def __ior__(self, keep: Any) -> "Kinds":  # type: ignore[override]
        return self | keep


def own_kinds(
    model: nn.Module,
    tokenizer: Any,
    keep: Any = None,
    *,
    reference: str = "start",
    steps: int | None = None,
    tokens: int | None = None,
    seed: int = 0,
    group: Any = None,
    tools: Sequence[Any] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> dict[str, Keep]:
    """The kinds of text that a language model writes itself, and those of `keep`, for `DriftLimit`.

    They are `"documents"` and, for a chat model, `"answers"` and `"answer starts"`. A model that
    cannot write has only `keep`. The model and torch's random stream are left as they were.

    Args:
        model: A model of Transformers, with or without adapters.
        tokenizer: Its tokenizer or processor.
        keep: More kinds by name, as strings, chats, prompts, rows or batches. Under the name of
            an own kind, examples replace it, `None` drops it, and `Keep(max_drift=...)` changes
            its limit. The result's `|` takes the same.
        reference: With `"base"`, the own kinds are written by, and compared with, the model
            without its adapters.
        steps: The planned optimizer steps. A longer run gets more texts.
        tokens: The length of the training examples. The texts grow with it.
        seed: The same seed gives the same texts.
        group: A process group that shares the writing. Each process gets all the texts.
        tools: For the chat template, as in `apply_chat_template`.
        chat_template_kwargs: Its other arguments, such as `enable_thinking`.

    Example:
        >>> keep = own_kinds(model, tokenizer) | {"french": ["Il pleut.", "Le train est parti."]}
        >>> limit = limpet.DriftLimit(model, keep, max_drift=0.05)
    """
    check_choice("reference", reference, ["start", "base"])
    # The later steps of a run distil on fewer texts.
    steps = _rounded(check_count("steps", steps or 1) / 2, FEWEST_STEPS, MOST_STEPS)
    tokens = _rounded(check_count("tokens", tokens or 1) * 0.8, FEWEST_TOKENS, MOST_TOKENS)
    options = template_options(tools, chat_template_kwargs)
    if group is None and (sharding := Sharding.of(model)):
        group = sharding.group
    prepared = partial(prepare, model, tokenizer, seed=seed, group=group)

    # The caller's examples come first, so that a fault in them shows before minutes of writing.
    named = keep if isinstance(keep, Mapping) else as_kinds(keep)
    given = {n: prepared(kind) for n, kind in as_kinds(keep).items() if kind.examples is not None}
    changes = {name: kind for name, kind in named.items() if name not in given}
    if not models.can_write(model, tokenizer) and (named or not models.is_causal(model)):
        return Kinds(given, prepared) | changes
    _, tokenizer = models.require_writer(model, tokenizer)
    names = [name for name in SIZES if name not in given and changes.get(name, True) is not None]
    with as_reference(model, reference):
        texts = _OwnTexts(Writer(model, tokenizer, seed, group), seed, steps, tokens, options)
        limits = Kinds(dict.fromkeys(texts.possible(names), Keep()), prepared) | changes
        own = {
            name: replace(texts.kind(name), max_drift=limit.max_drift, reference=reference)
            for name, limit in limits.items()
        }
    return Kinds(own | given, prepared)


@dataclass
class _OwnTexts:
    writer: Writer
    seed: int
    steps: int
    tokens: int
    options: Mapping[str, Any]
    _sides: dict[str, Sides] = field(default_factory=dict)

    def possible(self, names: list[str]) -> list[str]:
        documents = [name for name in names if name == "documents"]
        if names == documents or not has_template(self.writer.tokenizer):
            return documents
        if answers.can_chat(self.writer, self.options):
            return names
        _log.warning("The model has not learned its chat template, so it has no answers to keep.")
        return documents

    def kind(self, name: str) -> Keep:
        model, tokenizer = self.writer.model, self.writer.tokenizer
        held_out, trained = self._texts(name)
        padding = models.padding_token(model, tokenizer)
        return Keep(
            batched(trained, padding),
            held_out=batched(held_out, padding),
            private=False,
            decode=partial(models.token_texts, tokenizer),
            cache=self._cache.folder(self._options(name)),
        )

    def _texts(self, name: str) -> Sides:
        if name not in self._sides:
            settings = [name, list(map(self._counts, SIZES)), self.tokens, self.seed]
            if name != "documents":  # some templates hold today's date
                settings.append(chat_format(self.writer.tokenizer).around_request(self.options))
            write = partial(self._write, name)
            self._sides[name] = _distinct(self._cache.texts(settings, self._options(name), write))
        return self._sides[name]

    def _write(self, name: str) -> Sides:
        writer, counts = self._writer_for(name), self._counts(name)
        _log.info("Writing %d of the model's own %s", sum(counts), name)
        if name == "documents":
            return write_documents(writer, counts, self.tokens)
        if name == "answers":
            return answers.write_answers(writer, self._requests, counts, self.tokens, self.options)
        return answers.write_starts(writer, self._requests, counts, self.options)

    def _counts(self, name: str) -> tuple[int, int]:
        """Long texts come in smaller numbers."""
        held_out, for_a_step = SIZES[name]
        share = 1 if name == "answer starts" else max(0.5, math.sqrt(FEWEST_TOKENS / self.tokens))
        # Documents vary the most, so their number grows fastest with the run.
        steps = self.steps if name == "documents" else math.sqrt(FEWEST_STEPS * self.steps)
        steps = min(steps, math.sqrt(FEWEST_STEPS * MOST_STEPS))
        return math.ceil(share * held_out), math.ceil(share * for_a_step * steps)

    def _options(self, name: str) -> Mapping[str, Any]:
        return {} if name == "documents" else self.options

    def _writer_for(self, purpose: str) -> Writer:
        """With draws of its own, so that a kind is the same whichever others are cached."""
        writer = self.writer
        return Writer(writer.model, writer.tokenizer, f"{self.seed} {purpose}", writer.group)

    @cached_property
    def _requests(self) -> tuple[Lists, Lists]:
        count = sum(self._counts("answers") + self._counts("answer starts"))
        documents = self._texts("documents")
        return request_lists(self._writer_for("requests"), documents, count, self.options)

    @cached_property
    def _cache(self) -> TextCache:
        return TextCache(self.writer)


def _distinct(sides: Sides) -> Sides:
    """No text twice, and none without a prediction. A model may have only a few to write."""
    unique: dict[tuple[int, ...], tuple[int, Example]] = {}
    for side, examples in enumerate(sides):
        for example in examples:
            if any(label != IGNORED for label in example["labels"][1:]):
                unique.setdefault(tuple(example["input_ids"]), (side, example))
    held_out, trained = ([e for side, e in unique.values() if side == own] for own in (0, 1))
    if held_out and 2 * len(trained) >= len(held_out):
        return held_out, trained
    both = held_out + trained
    return both[1::2] or both, both[::2]


def _rounded(value: float, least: int, most: int) -> int:
    return min(most, least * 2 ** max(0, math.ceil(math.log2(value / least))))
