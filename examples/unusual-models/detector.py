"""Each image's matching loss, on a tiny DETR with random weights."""

import torch
from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

import limpet

backbone = ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], out_features=["stage1"])
sizes = {"d_model": 8, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "num_queries": 4}
layers = {"encoder_layers": 1, "decoder_layers": 1}
model = DetrForObjectDetection(
    DetrConfig(backbone_config=backbone, num_labels=3, **sizes, **layers)
)


def objects(count):
    return {"class_labels": torch.randint(3, (count,)), "boxes": 0.2 + 0.4 * torch.rand(count, 4)}


def losses(model, batch):
    outputs = model(batch["pixel_values"], batch.get("pixel_mask"))
    each = [
        model.loss_function(logits[None], [labels], model.device, boxes[None], model.config)[0]
        for logits, boxes, labels in zip(
            outputs.logits, outputs.pred_boxes, batch["labels"], strict=True
        )
    ]
    return torch.stack(each), None


batches = [{"pixel_values": torch.randn(2, 3, 16, 16), "labels": [objects(2), objects(3)]}]
penalty = limpet.Penalty(model, limpet.DiagonalFisher("empirical"), strength=100.0)
penalty.consolidate(batches, likelihood=limpet.Loss(), forward=losses)
