"""The model-written prompts that limpet ships, as far as a tokenizer is made for them."""

import random
import tomllib
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any

_LEAST_BYTES_A_TOKEN = 2.0
_HELD_OUT_SHARE = 0.4


@cache
def _lists(name: str) -> dict[str, list[str]]:
    text = files(__package__).joinpath("prompts", f"{name}.toml").read_text(encoding="utf-8")
    return {
        section: [line.replace("\\n", "\n") for line in lines.splitlines()]
        for section, lines in tomllib.loads(text).items()
    }


def shipped(name: str, tokenizer: Any) -> dict[str, list[str]]:
    """A file's lists, without the languages that the tokenizer lacks. Empty if it lacks English."""
    prose = _lists("documents")["prose"]
    if 2 * sum(_suits(tokenizer, text) for text in prose) < len(prose):
        return {}
    return {
        section: [text for text in texts if text.isascii() or _suits(tokenizer, text)]
        for section, texts in _lists(name).items()
    }


def halves(texts: Sequence[str], draws: random.Random) -> tuple[list[str], list[str]]:
    """In random order: those for the held-out examples, and those for training."""
    shuffled = draws.sample(texts, len(texts))
    cut = round(_HELD_OUT_SHARE * len(texts))
    return shuffled[:cut], shuffled[cut:]


def _suits(tokenizer: Any, text: str) -> bool:
    """A language that a model has seldom read is spelt out in bytes, or has unknown tokens."""
    try:
        tokens = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    except Exception:  # what `tokenizers` raises for an unknown word, if it has no token for one
        return False
    decoded = tokenizer.decode(tokens, skip_special_tokens=True)
    restored = "".join(decoded.lower().split()) == "".join(text.lower().split())
    return restored and len(text.encode()) >= _LEAST_BYTES_A_TOKEN * len(tokens)
