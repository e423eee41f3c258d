"""Batches of texts and image patches, on a tiny Qwen2-VL with random weights."""

import torch
from transformers import Qwen2VLConfig, Qwen2VLForConditionalGeneration

import limpet

text = {"vocab_size": 12, "hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 1}
text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "bos_token_id": 1, "eos_token_id": 2}
text |= {"rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 1]}}
vision = {"depth": 1, "embed_dim": 8, "hidden_size": 12, "num_heads": 2, "patch_size": 2}
special = {"vision_start_token_id": 8, "vision_end_token_id": 9, "image_token_id": 10}
config = Qwen2VLConfig(text_config=text, vision_config=vision, video_token_id=11, **special)
model = Qwen2VLForConditionalGeneration(config)

ids = torch.tensor([[8, 10, 9, 3, 4, 2, 0], [8, 10, 10, 9, 5, 6, 2]])
batches = [
    {
        "input_ids": ids,
        "attention_mask": (ids > 0).long(),
        "mm_token_type_ids": (ids == 10).long(),
        "pixel_values": torch.randn(4 + 8, 24),
        "image_grid_thw": torch.tensor([[1, 2, 2], [1, 2, 4]]),
        "labels": ids.where((ids > 0) & (ids < 8), -100),
    }
]
penalty = limpet.Penalty(model, limpet.DiagonalFisher("sample"), strength=100.0)
penalty.consolidate(batches)
