"""Texts that share a row of a Hugging Face batch, each given a row of its own."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from limpet.data.batches import Batch
from limpet.data.nesting import is_sequence, tensors
from limpet.errors import UnsupportedError

_ENDS = ("cu_seq_lens_q", "cu_seq_lens_k", "cu_seqlens")
_LONGEST = ("max_length_q", "max_length_k", "max_seqlen")
_BOUNDARY_KEYS = (*_ENDS, *_LONGEST, "seq_idx", "seq_lengths")
_IGNORED = -100


class _Text(NamedTuple):
    number: int
    row: int
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


def unpacked(batch: Batch, *, pad: bool = True, together: bool = False) -> Iterator[Batch]:
    """Batches with a row for each text, in order. A batch that is not packed is unchanged.

    Args:
        batch: Any.
        pad: Whether the model is given an attention mask. If not, only equal lengths share a batch.
        together: Pad all the texts into one batch, however much that wastes.
    """
    is_pair = is_sequence(batch) and len(batch) > 0
    features = batch[0] if is_pair else batch
    texts = _texts(features) if isinstance(features, Mapping) else []
    if len(texts) == len({text.row for text in texts}):
        yield batch
        return
    shape = _tokens(features).shape[:2]
    attention = features.get("attention_mask")
    pad = pad and (attention is None or attention.ndim == 2)
    for group in [texts] if together else _groups(texts, waste=2 if pad else 1):
        rows = _rows(features, group, shape, len(texts))
        if is_pair:
            yield rows, *(_column("labels", part, group, shape, len(texts)) for part in batch[1:])
        else:
            yield rows


def _tokens(features: Mapping[str, Any]) -> Any:
    tokens = features.get("input_ids")
    return features.get("inputs_embeds") if tokens is None else tokens


def _texts(features: Mapping[str, Any]) -> list[_Text]:
    """Empty if the batch marks no boundaries."""
    tokens = _tokens(features)
    if not isinstance(tokens, Tensor) or tokens.ndim < 2 or not tokens.numel():
        return []
    shape = tokens.shape[:2]

    def by_token(key: str) -> Tensor | None:
        values = features.get(key)
        fits = isinstance(values, Tensor) and values.shape in (shape, (1, shape[1]))
        return values.expand(shape).cpu() if fits and values is not None else None

    mask, positions, numbers = map(by_token, ("attention_mask", "position_ids", "seq_idx"))
    if numbers is None and mask is not None and not mask.is_floating_point() and mask.max() > 1:
        numbers = mask  # 1, 1, 1, 2, 2, 0
    ends = next((features[key] for key in _ENDS if features.get(key) is not None), None)
    if positions is None and numbers is None and ends is None:
        return []

    present = torch.ones(shape, dtype=torch.bool, device="cpu") if mask is None else mask != 0
    starts = torch.zeros_like(present)
    if ends is not None:
        ends = torch.as_tensor(ends).flatten().long().cpu()
        starts.view(-1)[ends[ends < starts.numel()]] = True
    if numbers is not None:
        starts[:, 1:] |= numbers[:, 1:] != numbers[:, :-1]
    if positions is not None and present.any():
        starts |= positions == positions[present].min()
    spans = []
    for row in range(shape[0]):
        spans += [(row, *span) for span in _spans(starts[row], present[row], mask is not None)]
    return [_Text(number, *span) for number, span in enumerate(spans)]


def _spans(starts: Tensor, present: Tensor, has_mask: bool) -> list[tuple[int, int]]:
    places = present.nonzero().flatten()
    if not len(places):
        return []
    cuts = [0, *(starts[places[1:]].nonzero().flatten() + 1).tolist(), len(places)]
    spans = [(int(places[start]), int(places[stop - 1]) + 1) for start, stop in pairwise(cuts)]
    # Without a mask, padding looks like many texts of one token, each at position zero.
    while not has_mask and len(spans) > 1 and spans[-1][1] - spans[-1][0] == 1:
        spans.pop()
    return spans


def _groups(texts: list[_Text], waste: float) -> Iterator[list[_Text]]:
    """Consecutive texts, which padding makes at most `waste` times as large."""
    group: list[_Text] = []
    tokens = longest = 0
    for text in texts:
        tokens, longest = tokens + text.length, max(longest, text.length)
        if longest * (len(group) + 1) > waste * tokens:
            yield group
            group, tokens, longest = [], text.length, text.length
        group.append(text)
    yield group


def _rows(
    features: Mapping[str, Any], group: list[_Text], shape: torch.Size, texts: int
) -> dict[str, Any]:
    rows = {
        key: _column(key, values, group, shape, texts)
        for key, values in features.items()
        if key not in _BOUNDARY_KEYS
    }
    lengths = torch.tensor([text.length for text in group], device="cpu")
    if (mask := rows.get("attention_mask")) is not None:
        rows["attention_mask"] = (mask != 0).to(mask.dtype) if mask.ndim == 2 else mask
    elif lengths.min() < lengths.max():
        rows["attention_mask"] = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
    return rows


def _column(key: str, values: Any, group: list[_Text], shape: torch.Size, texts: int) -> Any:
    if not tensors(values) or (isinstance(values, Tensor) and values.ndim == 0):
        return values
    if isinstance(values, Tensor):
        if key == "attention_mask" and values.ndim == 4:
            if len({text.length for text in group}) == 1:
                values = values.expand(shape[0], -1, -1, -1)
                return torch.stack([values[row, :, a:b, a:b] for _, row, a, b in group])
        elif values.shape[:2] in (shape, (1, shape[1])):
            values = values.expand(shape[0], *values.shape[1:])
            pieces = [values[row, start:stop] for _, row, start, stop in group]
            is_label = "label" in key and not values.is_floating_point()
            return pad_sequence(pieces, batch_first=True, padding_value=_IGNORED * is_label)
        elif values.shape == (texts,):
            return values[[text.number for text in group]]
        elif values.shape == shape[:1] and "label" not in key:
            return values[[text.row for text in group]]
    raise UnsupportedError(
        f"The batch packs {texts} texts into {shape[0]} rows, and each text is an example, but "
        f"nothing says which part of {key!r} belongs to which. Use a collator that pads."
    )
