"""Texts packed into few rows without padding. A row holds a prefix that they share only once."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from limpet.support.sequences import common_length

# Attention is quadratic in a row's length, and stays a small part of the work up to here.
_ROW = 256


class Packed(NamedTuple):
    """Each row is a prefix tree of its texts, in depth-first order."""

    input_ids: Tensor
    position_ids: Tensor
    ends: Tensor
    """For each token, the place in its row after the last one that continues it."""
    places: Tensor
    """(texts, positions): where each token went, as an index into the flattened rows."""

    def attention_mask(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Additive. A token sees its own text, up to itself."""
        ends = self.ends.to(device, non_blocking=True)
        sees = (torch.arange(ends.shape[1], device=device)[:, None] < ends[:, None]).tril()
        mask = torch.zeros_like(sees, dtype=dtype).masked_fill_(~sees, torch.finfo(dtype).min)
        return mask.unsqueeze(1)


def pack(ids: Tensor, lengths: Sequence[int]) -> Packed:
    """Rows of about equal length, from the first `lengths` tokens of each row of `ids`."""
    texts = [text[:length] for text, length in zip(ids.tolist(), lengths, strict=True)]
    rows, width = _rows(texts)
    tokens, position_ids = ids.new_zeros(2, len(rows), width)
    ends, places = torch.arange(1, width + 1, device="cpu").repeat(len(rows), 1), ids * 0
    for row, members in enumerate(rows):
        last, filled = None, 0
        for text in sorted(members, key=texts.__getitem__):
            shared, length = 0, lengths[text]
            if last is not None:
                shared = common_length(texts[last], texts[text])
                places[text, :shared] = places[last, :shared]
            own = torch.arange(filled, filled := filled + length - shared, device="cpu")
            tokens[row, own] = ids[text, shared:length]
            position_ids[row, own] = torch.arange(shared, length, device="cpu")
            places[text, shared:length] = own + row * width
            ends.view(-1)[places[text, :length]] = filled
            last = text
    return Packed(tokens, position_ids, ends, places)


def _rows(texts: list[list[int]]) -> tuple[list[list[int]], int]:
    """Each row's texts, and the longest row's length. A text joins the row that ends shortest."""
    ordered = sorted(texts)
    distinct = sum(map(len, texts)) - sum(map(common_length, ordered, ordered[1:]))
    rows: list[list[int]] = [[] for _ in range(min(math.ceil(distinct / _ROW), len(texts)))]
    filled = [0] * len(rows)
    for text in sorted(range(len(texts)), key=lambda text: -len(texts[text])):
        after = [
            size + len(texts[text]) - max([0, *(common_length(texts[text], texts[t]) for t in row)])
            for row, size in zip(rows, filled, strict=True)
        ]
        best = after.index(min(after))
        rows[best].append(text)
        filled[best] = after[best]
    return [row for row in rows if row], max(filled)
