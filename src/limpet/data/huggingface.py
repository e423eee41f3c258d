"""The conventions of Hugging Face batches, read without importing Transformers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from limpet.errors import BadValueError

_LABEL_KEYS = ("labels", "label")
_TEXT_KEYS = {"input_ids", "attention_mask", "token_type_ids", "position_ids", *_LABEL_KEYS}
_CAUSAL_SUFFIXES = ("ForCausalLM", "LMHeadModel")
# These generate text, but expect labels that are shifted already.
_UNSHIFTED = {"XLNetLMHeadModel", "XLMWithLMHeadModel", "FlaubertWithLMHeadModel"} | {
    f"{family}ForCausalLM"
    for family in (
        *("Bart", "BigBirdPegasus", "Blenderbot", "BlenderbotSmall", "Marian", "MBart", "Mvp"),
        *("Pegasus", "PLBart", "CpmAnt", "ProphetNet", "TrOCR", "Whisper"),
    )
}


def _is_encoder_decoder(model: nn.Module) -> bool:
    """Looks inside too, for the model may sit in an adapter or a wrapper of the user's."""
    configs = (getattr(module, "config", None) for module in model.modules())
    flags = (getattr(config, "is_encoder_decoder", None) for config in configs)
    return bool(next((flag for flag in flags if flag is not None), False))


def _predicts_next_token(model: nn.Module, logits: Tensor, labelled: bool) -> bool:
    if _is_encoder_decoder(model):
        return False
    for module in model.modules():
        names = {base.__name__ for base in type(module).__mro__}
        if "GenerationMixin" in names or any(name.endswith(_CAUSAL_SUFFIXES) for name in names):
            if labelled and {type(inner).__name__ for inner in module.modules()} & _UNSHIFTED:
                return False
            # A wrapper may put another head, such as a tagger, on a language model.
            vocabulary = getattr(getattr(module, "config", None), "vocab_size", None)
            return module is model or vocabulary in (None, logits.shape[-1])
    return False


def attention_masks(batch: Mapping[str, Any]) -> tuple[Tensor, ...]:
    masks = (batch.get(key) for key in ("attention_mask", "decoder_attention_mask"))
    return tuple(mask for mask in masks if isinstance(mask, Tensor) and mask.ndim == 2)


def model_inputs(model: nn.Module, batch: Mapping[str, Any]) -> dict[str, Any]:
    """The batch without its labels, unless the decoder's input is made from them."""
    if _is_encoder_decoder(model) and "decoder_input_ids" not in batch:
        return dict(batch)
    return {key: batch[key] for key in batch if key not in (*_LABEL_KEYS, "shift_labels")}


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
    if present is not None and present.ndim == 4 and labels is not None:
        present = None  # it says who attends to whom, and the labels say what counts
    present = None if present is None else present != 0
    if present is not None and present.shape != logits.shape[:2]:
        raise BadValueError(
            f"The attention mask has shape {tuple(present.shape)} and the logits "
            f"{tuple(logits.shape)}, so it does not say which outputs are padding. Pass "
            "`forward=` and return (outputs, targets, mask)."
        )
    if batch.get("shift_labels") is not None:  # which a causal model's loss prefers to `labels`
        return batch["shift_labels"], present
    if not _predicts_next_token(model, logits, labels is not None):
        return labels, present

    # Shifting the labels, not the logits, spares a copy of the largest tensor.
    labels = batch.get("input_ids") if labels is None else labels
    present = logits.new_ones(logits.shape[:2]) if present is None else present
    counted = torch.logical_and(present, present.roll(-1, dims=1))
    counted[:, -1] = False
    return (None if labels is None else labels.roll(-1, dims=1)), counted


def is_text(batch: Any) -> bool:
    """Whether it is a batch of tokens and nothing else, whose rows are its examples for sure."""
    return (
        isinstance(batch, Mapping)
        and isinstance(batch.get("input_ids"), Tensor)
        and batch.keys() <= _TEXT_KEYS
    )


def why_images_are_ragged(model: nn.Module, batch: Any) -> str | None:
    """Three texts may come with three images, of which the first has two and the second none."""
    if not isinstance(batch, Mapping) or not {"input_ids", "pixel_values"} <= batch.keys():
        return None
    configs = (getattr(module, "config", None) for module in model.modules())
    tokens = (getattr(config, "image_token_id", None) for config in configs)
    token = next((token for token in tokens if token is not None), None)
    if token is None or len((batch["input_ids"] == token).sum(-1).unique()) == 1:
        return None
    return "its texts have different numbers of image tokens"
