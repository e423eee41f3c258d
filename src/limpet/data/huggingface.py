"""The conventions of Hugging Face batches, read without importing Transformers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

_LABEL_KEYS = ("labels", "label")
_CAUSAL_SUFFIXES = ("ForCausalLM", "LMHeadModel")
# These generate text, but their labels are not shifted.
_UNSHIFTED = {"XLNetLMHeadModel", "XLMWithLMHeadModel"}


def _is_encoder_decoder(model: nn.Module) -> bool:
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))


def _predicts_next_token(model: nn.Module) -> bool:
    """Looks inside too, for the model may sit in an adapter or a wrapper of the user's."""
    names = {base.__name__ for kind in set(map(type, model.modules())) for base in kind.__mro__}
    if _is_encoder_decoder(model) or names & _UNSHIFTED:
        return False
    return "GenerationMixin" in names or any(name.endswith(_CAUSAL_SUFFIXES) for name in names)


def model_inputs(model: nn.Module, batch: Mapping[str, Any]) -> dict[str, Any]:
    """The batch without its labels, unless the decoder's input is made from them."""
    if _is_encoder_decoder(model) and "decoder_input_ids" not in batch:
        return dict(batch)
    return {key: value for key, value in batch.items() if key not in _LABEL_KEYS}


def targets_and_mask(
    model: nn.Module, batch: Mapping[str, Any], logits: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    """The label of each output, and which outputs count."""
    labels = next((batch[key] for key in _LABEL_KEYS if key in batch), None)
    if logits.ndim != 3:
        return labels, None
    present = batch.get(
        "decoder_attention_mask" if _is_encoder_decoder(model) else "attention_mask"
    )
    if present is not None and present.shape != logits.shape[:2]:
        raise ValueError(
            f"The attention mask has shape {tuple(present.shape)} and the logits "
            f"{tuple(logits.shape)}, so it does not say which outputs are padding. Pass "
            "`forward=` and return (outputs, targets, mask)."
        )
    if not _predicts_next_token(model):
        return labels, present

    # Shifting the labels, not the logits, spares a copy of the largest tensor.
    labels = batch.get("input_ids") if labels is None else labels
    present = logits.new_ones(logits.shape[:2]) if present is None else present
    counted = torch.logical_and(present, present.roll(-1, dims=1))
    counted[:, -1] = False
    return (None if labels is None else labels.roll(-1, dims=1)), counted
