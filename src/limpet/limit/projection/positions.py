"""Which examples the moments are taken on, and how much each of their positions weighs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from limpet.data.batches import Batch, take, why_ragged
from limpet.data.huggingface import attention_masks, is_text
from limpet.data.nesting import is_sequence, tensors
from limpet.data.predictions import Forward
from limpet.distributed.gathering import whole_weights
from limpet.drift import CausalLM, passes
from limpet.limit.keep import Keep
from limpet.support.modes import evaluating

POSITIONS = 2048
"""Of each kind: tokens, or examples of other data. The last batch may go beyond."""
PREDICTING = 0.5
"""The share of a text's weight on the positions whose predictions count."""
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Weighted:
    batch: Batch
    forward: Forward | None
    share: float
    """Of the moments' whole weight."""
    positions: tuple[Tensor, ...]
    """(examples, positions), for each sequence that the model reads."""

    @property
    def size(self) -> int:
        return _size(self.batch, self.positions)

    def weights(self, shape: torch.Size, device: torch.device) -> Tensor:
        """For each input vector of a layer, whose inputs have this shape but for the last axis."""
        fitting = (each for each in self.positions if shape in (each.shape, (each.numel(),)))
        weights = next(fitting, torch.ones(shape)).flatten().to(device)
        return weights * (self.share / weights.sum().clamp(min=1e-20))


def weighted(model: nn.Module, keep: Keep, share: float, most: float = POSITIONS) -> list[Weighted]:
    """The kind's first batches, which have that share of the weight together."""
    chosen, total = [], 0
    for batch, positions in _with_positions(model, keep):
        chosen.append((batch, positions))
        if (total := total + _size(batch, positions)) >= most:
            break
    return [Weighted(b, keep.forward, share * _size(b, p) / max(total, 1), p) for b, p in chosen]


def packed(model: nn.Module, batches: Sequence[Weighted]) -> list[Weighted]:
    """The same moments from fewer tokens: a language model's texts lose their padding."""
    with whole_weights(model), evaluating(model):
        language_model = CausalLM.of(model) if _is_causal(model) else None
    others, texts, weights = [], [], []
    for each in batches:
        is_plain = each.forward is None and each.positions and passes.is_plain_text(each.batch)
        if language_model is None or not is_plain:
            others.append(each)
            continue
        shares = each.weights(each.positions[0].shape, _CPU).view_as(each.positions[0])
        for row in shares.any(1).nonzero().flatten().tolist():
            texts.append({key: values[row, None].cpu() for key, values in each.batch.items()})
            weights.append(shares[row])
    for group in passes.text_groups([(0, len(row)) for row in weights], _CPU):
        assert language_model is not None
        shares = pad_sequence([weights[text] for text in group], batch_first=True)
        joined = passes.join_texts([texts[text] for text in group])
        inputs, places = language_model.inputs(joined, shares > 0)
        moved = torch.zeros_like(inputs["input_ids"], dtype=shares.dtype)
        moved.view(-1).index_add_(0, places, shares[shares > 0])
        others.append(Weighted(inputs, _logits, float(shares.sum()), (moved,)))
    return others


def _logits(model: nn.Module, inputs: Any) -> tuple[Any, None]:
    return model(**inputs, use_cache=False), None


def _size(batch: Batch, positions: tuple[Tensor, ...]) -> int:
    if positions:
        return int(positions[0].count_nonzero())
    return next((len(tensor) for tensor in tensors(batch) if tensor.ndim), 1)


def _with_positions(model: nn.Module, keep: Keep) -> Iterator[tuple[Batch, tuple[Tensor, ...]]]:
    is_causal, prefixes = _is_causal(model), dict[tuple[int, int], int]()
    for batch in (part for whole in keep.examples for part in _parts(whole, keep)):
        inputs: Any = batch[0] if is_sequence(batch) else batch
        if is_causal and is_text(inputs):
            yield batch, (_causal(inputs, prefixes),)
        else:
            masks = attention_masks(inputs) if isinstance(inputs, Mapping) else ()
            yield batch, tuple((mask != 0).float().cpu() for mask in masks)


def _parts(batch: Batch, keep: Keep) -> list[Batch]:
    """A large batch of texts is cut, so that no more of it is read than is needed."""
    if keep.whole_batches or not is_text(batch) or why_ragged(batch):
        return [batch]
    rows = max(1, POSITIONS // 2 // batch["input_ids"][0].numel())
    return [take(batch, slice(i, i + rows)) for i in range(0, len(batch["input_ids"]), rows)]


def _is_causal(model: nn.Module) -> bool:
    flags = {getattr(module, "is_causal", None) for module in model.modules()}
    return True in flags and False not in flags


def _causal(batch: Mapping[str, Tensor], prefixes: dict[tuple[int, int], int]) -> Tensor:
    """A prefix that texts share, such as a chat template, counts once: its inputs are the same."""
    tokens, labels = batch["input_ids"].cpu(), batch.get("labels")
    present = next(iter(attention_masks(batch)), torch.ones_like(tokens)).cpu() != 0
    labelled = labels is not None and labels.shape == tokens.shape
    predicting = present & (labels.cpu() != -100) if labels is not None and labelled else present
    predicting = nn.functional.pad(predicting[:, 1:], (0, 1)) & present
    context = torch.zeros_like(present)
    for row, (ids, mask) in enumerate(zip(tokens.tolist(), present.tolist(), strict=True)):
        prefix = -1
        for place in (place for place, there in enumerate(mask) if there):
            known = len(prefixes)
            prefix = prefixes.setdefault((prefix, ids[place]), known)
            context[row, place] = prefix == known
    read = predicting.flip(1).cumsum(1).flip(1) > 0 if labelled else present
    context = context & read | predicting
    shares = ((1 - PREDICTING, context), (PREDICTING, predicting))
    return torch.stack([share * each / each.sum().clamp(min=1) for share, each in shares]).sum(0)
