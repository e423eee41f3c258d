"""Whether one model of Transformers can have been tuned from another."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from limpet.errors import LimpetError, MismatchError

_SIZES = ("hidden_size", "num_hidden_layers")
_REMEDY = "Give the model that it was tuned from as the base."


def require_comparable(base: nn.Module, tuned: nn.Module) -> None:
    """Other models are comparable if their outputs are, which `Drift` checks."""
    first, second = (
        next((m for m in model.modules() if hasattr(type(m), "config_class")), None)
        for model in (base, tuned)
    )
    if first is None or second is None:
        return
    if (before := _architecture(first)) != (after := _architecture(second)):
        raise MismatchError(
            f"The tuned model has another architecture than the base: {after} against {before}. "
            + _REMEDY
        )
    old, new = (_vocabulary(each) for each in (first, second))
    if old != new and not (old < new and _keeps_old_tokens(first, second)):
        raise MismatchError(
            f"The tuned model has another vocabulary than the base: {new:,} tokens against "
            f"{old:,}, so their predictions cannot be compared. {_REMEDY}"
        )


@contextmanager
def running_the_tuned_model(name: str) -> Iterator[None]:
    """On inputs that the base has just read, so a failure means that the two differ."""
    try:
        yield
    except (LimpetError, torch.OutOfMemoryError):
        raise
    except (RuntimeError, IndexError) as error:
        raise MismatchError(
            f"The tuned model fails on the inputs of {name!r}, which the base reads ({error}). It "
            f"may have another architecture or vocabulary. {_REMEDY}"
        ) from error


def _architecture(model: Any) -> dict[str, Any]:
    config = model.config.get_text_config()
    sizes = {name: getattr(config, name) for name in _SIZES if hasattr(config, name)}
    return {"model_type": config.model_type, **sizes}


def _vocabulary(model: Any) -> int:
    return getattr(model.config.get_text_config(), "vocab_size", None) or 0


def _keeps_old_tokens(base: Any, tuned: Any) -> bool:
    """Tokens that were added leave the embeddings of the old ones near where they were."""
    old, new = (model.get_input_embeddings().weight.detach() for model in (base, tuned))
    rows = slice(0, len(old), max(1, len(old) // 256))
    old, new = (each[rows].float().cpu() for each in (old, new))
    return bool(F.cosine_similarity(old, new).median() > 0.8)
