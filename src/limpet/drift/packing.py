"""Texts that share a prefix, packed into few rows that each hold the prefix once."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Attention is quadratic in a row's length, and stays a small part of the work up to here.
_ROW = 256


class Packed(NamedTuple):
    input_ids: Tensor
    position_ids: Tensor
    texts: Tensor
    """Which text a token is of, from 1. The prefix is 0, and padding −1."""
    places: Tensor
    """(texts, positions): where each token went, as an index into the flattened rows."""

    def attention_mask(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Additive. A token sees the prefix and its own text, up to itself."""
        texts = self.texts.to(device, non_blocking=True)
        sees = ((texts[:, None] == texts[..., None]) | (texts[:, None] == 0)).tril()
        mask = torch.zeros_like(sees, dtype=dtype).masked_fill_(~sees, torch.finfo(dtype).min)
        return mask.unsqueeze(1)


def pack(ids: Tensor, lengths: Sequence[int]) -> Packed:
    """Rows of about equal length, from the first `lengths` tokens of each row of `ids`."""
    prefix = int((ids == ids[:1]).all(0)[: min(lengths)].cumprod(0).sum())
    filled = [prefix] * max(1, min(math.ceil(sum(n - prefix for n in lengths) / _ROW), len(ids)))
    starts = {}
    for text in sorted(range(len(ids)), key=lambda text: -lengths[text]):
        row = filled.index(min(filled))
        starts[text] = row, filled[row]
        filled[row] += lengths[text] - prefix
    width, positions = max(filled), torch.arange(ids.shape[1], device="cpu")
    tokens, position_ids = ids.new_zeros(2, len(filled), width)
    texts, places = torch.full_like(tokens, -1), torch.zeros_like(ids)
    tokens[:, :prefix], position_ids[:, :prefix] = ids[0, :prefix], positions[:prefix]
    texts[:, :prefix], places[:, :prefix] = 0, positions[:prefix]
    for text, (row, start) in starts.items():
        own, there = slice(prefix, lengths[text]), slice(start, start + lengths[text] - prefix)
        tokens[row, there], position_ids[row, there] = ids[text, own], positions[own]
        texts[row, there], places[text, own] = (
            text + 1,
            positions[own] + row * width + start - prefix,
        )
    return Packed(tokens, position_ids, texts, places)
