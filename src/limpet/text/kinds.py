"""A language model's own kinds, and those that the caller adds."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from torch import nn

from limpet.distributed.fsdp import Sharding
from limpet.errors import BadValueError
from limpet.limit.keep import Keep, as_kinds
from limpet.support.arguments import check_choice, check_count
from limpet.text import answers, models
from limpet.text.chats import IGNORED, has_template, template_options
from limpet.text.documents import write_documents
from limpet.text.encoding import Example, batched
from limpet.text.preparing import as_reference, prepare
from limpet.text.requests import request_lists
from limpet.text.text_cache import TextCache
from limpet.text.writer import Sides, Writer

SIZES = {
    # The held-out texts, and those to train on for each planned step.
    "documents": (48, 1.0),
    "answers": (24, 0.5),
    "answer starts": (128, 3.0),
}
FEWEST_STEPS, MOST_STEPS = 60, 240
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
    steps = _rounded(check_count("steps", steps or 1) * 0.7, FEWEST_STEPS, MOST_STEPS)
    tokens = _rounded(check_count("tokens", tokens or 1) * 0.8, FEWEST_TOKENS, MOST_TOKENS)
    options = template_options(tools, chat_template_kwargs)
    if group is None and (sharding := Sharding.of(model)):
        group = sharding.group
    prepared = partial(prepare, model, tokenizer, seed=seed, group=group)

    # The caller's examples come first, so that a fault in them shows before minutes of writing.
    named = keep if isinstance(keep, Mapping) else as_kinds(keep)
    given = {n: prepared(kind) for n, kind in as_kinds(keep).items() if kind.examples is not None}
    rest = {name: kind for name, kind in named.items() if name not in given}
    own = {}
    if models.can_write(model, tokenizer) or (models.is_causal(model) and not named):
        _, tokenizer = models.require_writer(model, tokenizer)
        names = list(SIZES) if has_template(tokenizer) else ["documents"]
        names = [name for name in names if name not in given and rest.get(name, True) is not None]
        Kinds(dict.fromkeys(names, Keep()), prepared) | rest
        with as_reference(model, reference):
            own = _written(model, tokenizer, names, steps, tokens, seed, group, options)
    own = {name: replace(kind, reference=reference) for name, kind in own.items()}
    return Kinds(dict(Kinds(own, prepared) | rest) | given, prepared)


def _written(
    model: nn.Module,
    tokenizer: Any,
    names: list[str],
    steps: int,
    tokens: int,
    seed: int,
    group: Any,
    options: Mapping[str, Any],
) -> dict[str, Keep]:
    def writer(purpose: str) -> Writer:
        """One of its own, so that a kind is the same whichever others are written or cached."""
        return Writer(model, tokenizer, f"{seed} {purpose}", group)

    def counts(name: str) -> tuple[int, int]:
        held_out, for_a_step = SIZES[name]
        share = 1 if name == "answer starts" else max(0.5, math.sqrt(FEWEST_TOKENS / tokens))
        return math.ceil(share * held_out), math.ceil(share * for_a_step * steps)

    @cache
    def lists() -> Any:
        count = sum(counts("answers") + counts("answer starts"))
        return request_lists(writer("requests"), texts("documents"), count, options)

    def write(name: str) -> Sides:
        _log.info("Writing %d of the model's own %s", sum(counts(name)), name)
        if name == "documents":
            return write_documents(writer(name), counts(name), tokens)
        if name == "answers":
            return _distinct(
                answers.write_answers(writer(name), lists(), counts(name), tokens, options)
            )
        return answers.write_starts(writer(name), lists(), counts(name), options)

    @cache
    def texts(name: str) -> Sides:
        settings = [name, [counts(each) for each in SIZES], tokens, seed]
        return stored.texts(settings, own_options(name), lambda: _distinct(write(name)))

    def own_options(name: str) -> Mapping[str, Any]:
        return {} if name == "documents" else options

    if set(names) - {"documents"} and not answers.can_chat(writer("template"), options):
        _log.warning("The model has not learned its chat template, so it has no answers to keep.")
        names = [name for name in names if name == "documents"]
    if not names:
        return {}
    stored, padding = TextCache(writer("")), models.padding_token(model, tokenizer)
    return {
        name: Keep(
            batched(texts(name)[1], padding),
            held_out=batched(texts(name)[0], padding),
            private=False,
            decode=partial(models.token_texts, tokenizer),
            cache=stored.folder(own_options(name)),
        )
        for name in names
    }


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
