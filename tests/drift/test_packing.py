import random

import pytest
import torch

from limpet.drift.packing import pack


@pytest.mark.parametrize("seed", range(8))
def test_each_token_sees_exactly_its_own_text(seed):
    draws = random.Random(seed)
    ids = torch.tensor(
        [[draws.choice([1, 1, 1, 2]) for _ in range(40)] for _ in range(5 * seed + 1)]
    )
    lengths = [draws.randint(1, 40) for _ in ids]
    packed = pack(ids, lengths)
    sees = packed.attention_mask(torch.float32, ids.device)[:, 0] == 0
    for text, places, length in zip(ids, packed.places.tolist(), lengths, strict=True):
        for position in range(length):
            row, place = divmod(places[position], packed.input_ids.shape[1])
            assert packed.input_ids[row, sees[row, place]].equal(text[: position + 1])
            assert packed.position_ids[row, sees[row, place]].tolist() == [*range(position + 1)]


def test_texts_share_a_prefix_even_beside_one_that_has_another():
    ids = torch.arange(5 * 30).view(5, 30)
    ids[:4, :20] = ids[0, :20]
    assert pack(ids, [30] * 5).input_ids.shape == (1, 20 + 4 * 10 + 30)
