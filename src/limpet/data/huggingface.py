"""The conventions of Hugging Face batches, read without importing Transformers."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from limpet.errors import BadValueError

_LABEL_KEYS = ("labels", "label")
_TEXT_KEYS = {"input_ids", "attention_mask", "token_type_ids", "position_ids", *_LABEL_KEYS}
_IGNORED = -100
_SHIFTS: dict[type, bool] = {}
_ASKED: WeakSet[nn.Module] = WeakSet()


def _settings(model: nn.Module, name: str, of: str = "config") -> Iterator[Any]:
    """Looks inside too, for the model may sit in an adapter or a wrapper of the user's."""
    values = (getattr(getattr(module, of, None), name, None) for module in model.modules())
    return (value for value in values if value is not None)


def is_encoder_decoder(model: nn.Module) -> bool:
    return bool(next(_settings(model, "is_encoder_decoder"), False))


def _generates(module: nn.Module) -> bool:
    return _can_generate(type(module))  # type: ignore[arg-type]


@lru_cache(maxsize=1024)
def _can_generate(kind: type) -> bool:
    # A model that was written without Transformers' mixin has only its name to tell.
    is_named = any(base.__name__.endswith(("ForCausalLM", "LMHeadModel")) for base in kind.__mro__)
    return is_named or (hasattr(kind, "can_generate") and kind.can_generate())


def writes_text(model: nn.Module) -> bool:
    return any(map(_generates, model.modules()))


def causal_model(model: nn.Module) -> nn.Module | None:
    """The language model that it is or holds, if that predicts the token after each input."""
    found: Any = next(filter(_generates, model.modules()), None)
    if found is None or is_encoder_decoder(model):
        return None
    return causal_model(found.get_base_model()) if hasattr(found, "get_base_model") else found


def shifts_labels(model: nn.Module) -> bool | None:
    """Whether a causal model's own loss shifts its labels, as most do, or None if it does not say.

    The first call for a class runs it on two tokens. After a shift, the first label has no effect.
    """
    if (inner := causal_model(model)) is None:
        return None
    if type(inner) not in _SHIFTS and inner not in _ASKED:
        _ASKED.add(inner)
        with suppress(Exception), torch.no_grad():
            ids = torch.ones(1, 2, dtype=torch.long, device=next(inner.parameters()).device)
            labels = ids.new_tensor([[[0, _IGNORED]], [[2, _IGNORED]]])
            losses = (inner(input_ids=ids, labels=each).loss for each in labels)
            _SHIFTS[type(inner)] = not (first := next(losses)) > 0 or bool(first == next(losses))
    return _SHIFTS.get(type(inner))


def _predicts_next_token(model: nn.Module, batch: Any, logits: Tensor, labels: Any) -> bool:
    if (inner := causal_model(model)) is None:
        return False
    # A wrapper may put another head, such as a tagger, on a language model.
    vocabulary = getattr(getattr(inner, "config", None), "vocab_size", None)
    if not _generates(model) and vocabulary not in (None, logits.shape[-1]):
        return False
    if labels is None or (shifts := shifts_labels(model)):
        return True
    ids = batch.get("input_ids")
    if shifts is None and (ids is None or not ((labels == ids) | (labels < 0)).all()):
        raise BadValueError(
            f"{type(inner).__name__} gives no loss that shows whether it shifts its labels, and "
            "they are not its input tokens. Pass `forward=` and return (logits, targets), with "
            "each target at the position that predicts it."
        )
    return shifts is None


def problem_type(model: nn.Module, outputs: Tensor, labels: Any, *, own: bool) -> str | None:
    """That of a classifier's config, or else what Transformers would infer from the labels.

    Unless the outputs are the model's `own`, only a config that says so, and fits them, counts.
    """
    if outputs.ndim > 2 or (classes := next(_settings(model, "num_labels"), None)) is None:
        return None
    declared, width = next(_settings(model, "problem_type"), None), outputs.shape[1:].numel()
    if not own or declared is not None:
        return declared if own or width == classes else None
    # Every config has `num_labels`, but only Transformers' own heads have it themselves.
    if not any("num_labels" in vars(module) for module in model.modules()):
        return None
    if width == 1:
        return "regression" if classes == 1 else None
    is_vector = isinstance(labels, Tensor) and labels.shape[1:].numel() > 1
    return "multi_label_classification" if is_vector and labels.is_floating_point() else None


def end_tokens(model: nn.Module) -> list[int]:
    sources = (_settings(model, "eos_token_id", of) for of in ("generation_config", "config"))
    found: list[Any] = [next(source, []) for source in sources]
    return [token for each in found for token in ([each] if isinstance(each, int) else each)]


def class_names(model: nn.Module, classes: Sequence[int]) -> list[str]:
    names: Mapping[int, str] = next(_settings(model, "id2label"), {})
    return [str(names.get(each, f"class {each}")) for each in classes]


def attention_masks(batch: Mapping[str, Any]) -> tuple[Tensor, ...]:
    masks = (batch.get(key) for key in ("attention_mask", "decoder_attention_mask"))
    return tuple(mask for mask in masks if isinstance(mask, Tensor) and mask.ndim == 2)


def model_inputs(model: nn.Module, batch: Mapping[str, Any]) -> dict[str, Any]:
    """The batch without its labels, unless the decoder's input is made from them."""
    if is_encoder_decoder(model) and "decoder_input_ids" not in batch:
        return dict(batch)
    return {key: batch[key] for key in batch if key not in (*_LABEL_KEYS, "shift_labels")}


def without_virtual_tokens(model: nn.Module, batch: Mapping[str, Any], logits: Tensor) -> Tensor:
    """Prompt tuning puts outputs of its own before those of the input tokens."""
    ids = batch.get("input_ids")
    is_longer = logits.ndim == 3 and isinstance(ids, Tensor) and logits.shape[1] > ids.shape[-1]
    if is_longer and next(_settings(model, "is_prompt_learning", "active_peft_config"), False):
        return logits if is_encoder_decoder(model) else logits[:, -batch["input_ids"].shape[-1] :]
    return logits


def targets_and_mask(
    model: nn.Module, batch: Mapping[str, Any], logits: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    """The label of each output, and which outputs count."""
    labels = next((batch[key] for key in _LABEL_KEYS if key in batch), None)
    if logits.ndim != 3:
        return labels, None
    present = batch.get("decoder_attention_mask" if is_encoder_decoder(model) else "attention_mask")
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
    if not _predicts_next_token(model, batch, logits, labels):
        return labels, present

    labels = batch.get("input_ids") if labels is None else labels
    return _shifted(labels, logits.new_ones(logits.shape[:2]) if present is None else present)


def _shifted(labels: Any, present: Tensor) -> tuple[Any, Tensor]:
    """Shifting the labels, not the logits, spares a copy of the largest tensor."""
    counted = torch.logical_and(present, present.roll(-1, dims=1))
    counted[:, -1] = False
    return (None if labels is None else labels.roll(-1, dims=1)), counted


def next_tokens(batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The target of each position of a causal model's batch, and which positions count."""
    ids = batch["input_ids"]
    present = batch["attention_mask"] if "attention_mask" in batch else torch.ones_like(ids)
    targets, counted = _shifted(batch.get("labels", ids), present)
    return targets, counted & (targets != _IGNORED)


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
    token = next(_settings(model, "image_token_id"), None)
    if token is None or len((batch["input_ids"] == token).sum(-1).unique()) == 1:
        return None
    return "its texts have different numbers of image tokens"
