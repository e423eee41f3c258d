"""LoRA on a backbone, through PEFT."""

from torch import nn

from limpet.errors import BadValueError
from limpet.integrations.extras import from_extra


def add_lora(body: nn.Module, rank: int) -> None:
    """Freeze it, and give each linear layer and ungrouped convolution an adapter of scale 1."""
    with from_extra("transformers"):
        from peft import LoraConfig, inject_adapter_in_model

    targets = []
    for name, layer in body.named_modules():
        if name and type(layer) in (nn.Linear, nn.Conv2d) and getattr(layer, "groups", 1) == 1:
            targets.append(name)
        if isinstance(layer, nn.TransformerEncoderLayer):
            # Its fused path for inference would skip the adapters. Any hook switches that off.
            layer.register_forward_hook(lambda *_: None)
    if not targets:
        raise BadValueError(
            "lora_rank needs a backbone with nn.Linear or nn.Conv2d layers inside it. Leave it out."
        )
    pattern = "|".join(name.replace(".", r"\.") for name in targets)  # a list would match suffixes
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=pattern), body)
