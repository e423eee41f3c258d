"""Each utterance's CTC loss, on a tiny wav2vec 2.0 with random weights."""

import torch
from torch.nn import functional as F
from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

import limpet

sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
front = {"conv_dim": [4], "conv_kernel": [4], "conv_stride": [4], "feat_extract_norm": "layer"}
positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
model = Wav2Vec2ForCTC(Wav2Vec2Config(vocab_size=5, **sizes, **front, **positions))


def losses(model, batch):
    mask, labels = batch["attention_mask"], batch["labels"]
    log_p = model(batch["input_values"], attention_mask=mask).logits.log_softmax(-1)
    frames, letters = model._get_feat_extract_output_lengths(mask.sum(1)), labels >= 0
    blank = model.config.pad_token_id
    each = F.ctc_loss(log_p.transpose(0, 1), labels[letters], frames, letters.sum(1), blank, "none")
    return each, None


batches = [
    {
        "input_values": torch.randn(3, 64),
        "attention_mask": (torch.arange(64) < torch.tensor([[64], [48], [56]])).long(),
        "labels": torch.tensor([[1, 2, 3], [4, 1, -100], [2, -100, -100]]),
    }
]
penalty = limpet.Penalty(model, limpet.DiagonalFisher("empirical"), strength=100.0)
penalty.consolidate(batches, likelihood=limpet.Loss(), forward=losses)
