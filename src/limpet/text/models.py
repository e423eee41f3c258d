"""What a model of Transformers and its tokenizer say about themselves."""

import inspect
import sys
from collections.abc import Sequence
from typing import Any

from torch import nn

from limpet.errors import BadTypeError, UnsupportedError


def transformer(model: Any) -> Any:
    """The model of Transformers inside any wrappers, or None."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return next((m for m in modules if hasattr(type(m), "can_generate")), None)


def text_tokenizer(tokenizer: Any) -> Any:
    """The tokenizer inside any processor. None for a feature extractor."""
    if not hasattr(tokenizer, "eos_token_id"):
        tokenizer = getattr(tokenizer, "tokenizer", None)
    return tokenizer if hasattr(tokenizer, "eos_token_id") else None


def is_causal(model: Any) -> bool:
    inner = transformer(model)
    return (
        inner is not None
        and inner.can_generate()
        and not inner.config.is_encoder_decoder
        and not is_sentence_transformer(model)
    )


def is_encoder_decoder(model: Any) -> bool:
    """One that writes, unlike a classifier on such a model."""
    inner = transformer(model)
    return inner is not None and inner.can_generate() and inner.config.is_encoder_decoder


def is_sentence_transformer(model: Any) -> bool:
    return isinstance(model, nn.Sequential) and hasattr(model, "preprocess")


def can_write(model: nn.Module, tokenizer: Any) -> bool:
    """Whether the model has kinds of its own."""
    return is_causal(model) and text_tokenizer(tokenizer) is not None


def require_writer(model: nn.Module, tokenizer: Any) -> tuple[Any, Any]:
    """The language model inside any wrappers, and the tokenizer inside any processor."""
    if not is_causal(model):
        raise UnsupportedError(
            f"A {type(transformer(model) or model).__name__} is no causal language model, so it "
            "cannot write its own text. Give it examples of what it should keep, as `keep=` or "
            "by `consolidate(old)`."
        )
    if text_tokenizer(tokenizer) is None:
        raise BadTypeError(
            f"The model needs its tokenizer to write its own text, but got {tokenizer!r}. In a "
            "trainer, pass it as `processing_class=`, or call `trainer.consolidate(old)` first."
        )
    return transformer(model), text_tokenizer(tokenizer)


def input_names(model: nn.Module) -> set[str]:
    return set(inspect.signature(type(transformer(model) or model).forward).parameters)


def setting(model: nn.Module, name: str) -> Any:
    inner = transformer(model)
    return None if inner is None else getattr(inner.config.get_text_config(), name, None)


def context_length(model: nn.Module) -> int:
    """Less the positions that a prompt learned with PEFT takes."""
    configs = [
        m.active_peft_config for m in model.modules() if hasattr(type(m), "active_peft_config")
    ]
    learned = sum(getattr(config, "num_virtual_tokens", 0) for config in configs)
    return (setting(model, "max_position_embeddings") or sys.maxsize) - learned


def vocabulary_size(model: nn.Module) -> int:
    """The tokenizer may have more tokens, or fewer."""
    return setting(model, "vocab_size") or sys.maxsize


def end_tokens(model: nn.Module, tokenizer: Any) -> set[int]:
    config = getattr(transformer(model), "generation_config", None)
    configured = getattr(config, "eos_token_id", None)
    listed = configured if isinstance(configured, list | tuple) else [configured]
    ends = (*listed, getattr(tokenizer, "eos_token_id", None))
    return {token for token in ends if token is not None}


def start_token(model: nn.Module, tokenizer: Any) -> int:
    """Without a start token, texts were trained on with the previous one's end before them."""
    candidates = (
        tokenizer.bos_token_id,
        setting(model, "bos_token_id"),
        tokenizer.eos_token_id,
        setting(model, "eos_token_id"),
    )
    for token in candidates:
        if isinstance(token, int) and token < vocabulary_size(model):
            return token
    raise UnsupportedError(
        "Neither the tokenizer nor the model names a token that starts or ends a text, so the "
        "model has nothing to write from. Set `tokenizer.bos_token`, or give `own_text` `prompts=`."
    )


def token_texts(tokenizer: Any, tokens: Sequence[int]) -> list[str]:
    """They join to the text. A character of several tokens goes with the last of them."""
    size, texts, pending = len(tokenizer), [], []
    lead = tokenizer.encode("a", add_special_tokens=False)  # or a first space may be dropped
    skipped = len(tokenizer.decode(lead))
    for place, token in enumerate(tokens, start=1):
        pending += [token] * (0 <= token < size)
        text = tokenizer.decode(lead + pending)[skipped:]
        is_partial = text.endswith("\ufffd") and len(pending) < 4 and place < len(tokens)
        texts.append("" if is_partial else text)
        pending = pending if is_partial else []
    return texts


def padding_token(model: nn.Module, tokenizer: Any) -> int:
    """The config's comes first, for a classifier finds a text's last token by it."""
    candidates = (
        setting(model, "pad_token_id"),
        getattr(tokenizer, "pad_token_id", None),
        getattr(tokenizer, "eos_token_id", None),
    )
    size = vocabulary_size(model)
    return next((t for t in candidates if isinstance(t, int) and 0 <= t < size), 0)
