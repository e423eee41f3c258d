"""What a language model is given to write from: a start token, a prompt, or its chat template."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from limpet.errors import BadTypeError, BadValueError, UnsupportedError

Prompt = str | Sequence[Mapping[str, Any]]

_PLACEHOLDER = "LIMPETPLACEHOLDER"


@dataclass(frozen=True)
class Opening:
    tokens: tuple[int, ...]
    handover: tuple[int, ...] = ()
    """If the model writes a user's turn first: what ends that turn and begins the assistant's."""
    prompted: bool = True


def end_tokens(language_model: Any, tokenizer: Any) -> set[int]:
    configured = getattr(getattr(language_model, "generation_config", None), "eos_token_id", None)
    listed = configured if isinstance(configured, list | tuple) else [configured]
    return {token for token in (*listed, tokenizer.eos_token_id) if token is not None}


def unprompted(language_model: Any, tokenizer: Any) -> Opening:
    if tokenizer.chat_template:
        template = _in_template(tokenizer, [{"role": "user", "content": _PLACEHOLDER}])
        before, found, after = template.partition(_PLACEHOLDER)
        if found and after:
            # A space belongs to the token that follows it, which is the model's to choose.
            start = _encode(tokenizer, before.rstrip(" ")) or _start(language_model, tokenizer)
            return Opening(start, _encode(tokenizer, after))
    return Opening(_start(language_model, tokenizer), prompted=False)


def prompted(language_model: Any, tokenizer: Any, prompt: Prompt) -> Opening:
    if isinstance(prompt, str) and not tokenizer.chat_template:
        tokens = list(tokenizer(prompt)["input_ids"])
        if tokens[-1:] == [tokenizer.eos_token_id]:  # some tokenizers close every text
            tokens.pop()
        return Opening(tuple(tokens) or _start(language_model, tokenizer))
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(messages, Sequence) or not all(isinstance(m, Mapping) for m in messages):
        raise BadTypeError(
            "Each of `prompts` must be a string, or a list of messages with a role and a content, "
            f"but one is a {type(prompt).__name__}."
        )
    if not tokenizer.chat_template:
        raise BadValueError(
            "`prompts` holds conversations, but the tokenizer has no chat template. Pass strings."
        )
    return Opening(_encode(tokenizer, _in_template(tokenizer, messages)))


def _start(language_model: Any, tokenizer: Any) -> tuple[int, ...]:
    """Without a start token, texts were trained on with the previous one's end before them."""
    config = language_model.config
    candidates = (
        tokenizer.bos_token_id,
        tokenizer.eos_token_id,
        getattr(config, "bos_token_id", None),
        getattr(config, "eos_token_id", None),
    )
    words = getattr(config.get_text_config(), "vocab_size", None) or len(tokenizer)
    for token in candidates:
        if isinstance(token, int) and token < words:
            return (token,)
    raise UnsupportedError(
        "Neither the tokenizer nor the model names a token that starts or ends a text, so the "
        "model has nothing to write from. Set `tokenizer.bos_token`, or give `own_text` `prompts=`."
    )


def _in_template(tokenizer: Any, messages: Sequence[Mapping[str, Any]]) -> str:
    return tokenizer.apply_chat_template(list(messages), tokenize=False, add_generation_prompt=True)


def _encode(tokenizer: Any, text: str) -> tuple[int, ...]:
    return tuple(tokenizer(text, add_special_tokens=False)["input_ids"])
