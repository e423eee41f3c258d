"""The outputs of embedding models: Sentence Transformers, and encoders without a head."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from limpet.support.precision import widen

# What Sentence Transformers' collator puts after a column's name.
_INPUTS = (
    *("input_ids", "sentence_embedding", "pixel_values", "pixel_values_videos"),
    *("input_features", "input_values"),
)


def is_sentence_transformer(model: nn.Module) -> bool:
    return isinstance(model, nn.Sequential) and hasattr(model, "encode")


def columns(batch: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each column's features, from keys such as `anchor_input_ids` and `positive_input_ids`."""
    prefixes = [k.removesuffix(end) for k in batch for end in _INPUTS if k.endswith(f"_{end}")]
    return [
        {key.removeprefix(prefix): batch[key] for key in batch if key.startswith(prefix)}
        for prefix in dict.fromkeys(prefixes or [""])
    ]


def read(result: Any, features: Any) -> Tensor | None:
    """(examples, dimensions), or (examples, 2, dimensions) for a text and an image each."""
    if not isinstance(result, Mapping) or "logits" in result:
        return None
    if "sentence_embedding" in result:
        return result["sentence_embedding"]
    if projected := [v for k, v in result.items() if str(k).endswith("_embeds") and v.ndim == 2]:
        return projected[0] if len(projected) == 1 else torch.stack(projected, 1)
    hidden, pooled = result.get("last_hidden_state"), result.get("pooler_output")
    parts = [] if pooled is None else [pooled.flatten(1)]
    if hidden is not None and hidden.ndim == 3:
        mask = features.get("attention_mask") if isinstance(features, Mapping) else None
        if mask is not None and mask.shape == hidden.shape[:2]:
            hidden = hidden.where(mask.unsqueeze(-1) != 0, 0)
        parts.append(widen(hidden).sum(1))
    # Either pooling may be the one in use. Side by side, their cosines are averaged.
    return torch.cat([F.normalize(widen(part), dim=-1) for part in parts], -1) if parts else None


def have_unit_length(outputs: Tensor) -> bool:
    rows = widen(outputs.detach()[:8]).reshape(-1, outputs.shape[-1])[:64]
    tolerance = max(1e-5, torch.finfo(outputs.dtype).eps)
    is_one_hot = bool((rows.abs().amax(-1) > 0.99).all())
    return bool(((rows.norm(dim=-1) - 1).abs() < tolerance).all()) and not is_one_hot
