"""Finding the LoRA adapters of a PEFT model."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import nn

from limpet import Adapter
from limpet.errors import BadValueError, UnsupportedError
from limpet.integrations.extras import from_extra

with from_extra("transformers"):
    from peft.tuners.lora import layer as lora
    from peft.tuners.tuners_utils import BaseTunerLayer

_PLAIN_LAYERS = (lora.Linear, lora.Embedding, lora.Conv1d, lora.Conv2d, lora.Conv3d)
_QUANTISED_LAYERS = "peft.tuners.lora.bnb"  # a module that needs bitsandbytes


def lora_adapters(model: nn.Module) -> list[Adapter]:
    """The model's LoRA adapters, for `Penalty(..., adapters=lora_adapters)`.

    The penalty then measures each frozen base weight W and holds `W + Σ scaling · B A` over the
    active adapters. It equals the penalty on the merged model. A 4-bit or 8-bit base of
    bitsandbytes gives the answer of its dequantised twin.

    Example:
        >>> model = get_peft_model(pretrained, LoraConfig(r=8))
        >>> penalty = limpet.Penalty(model, estimator, strength=100.0, adapters=lora_adapters)
        >>> penalty.consolidate(old_texts)  # and then train the adapter

    Reference: Hu et al., "LoRA: low-rank adaptation of large language models", 2021.
    """
    modules = dict(model.named_modules())
    owners = Counter(p for module in modules.values() for p in module._parameters.values())
    adapters: list[Adapter] = []
    for name, layer in modules.items():
        if isinstance(layer, BaseTunerLayer):
            if reason := _why_not_plain(layer, owners):
                raise UnsupportedError(
                    f"The adapted layer {name!r} {reason}, so the change to its weight is not "
                    "scaling · B A. Leave it out of the adapter's targets, or train without "
                    "`adapters=` and hold the adapter's own parameters."
                )
            adapters += _adapters_of(layer)
    if not adapters:
        raise BadValueError(
            "The model has no LoRA layer. Create the penalty after `get_peft_model`, or leave "
            "`adapters=` out."
        )
    return adapters


def _why_not_plain(layer: Any, owners: Counter[Any]) -> str | None:
    base = layer.get_base_layer()
    if type(layer) not in _PLAIN_LAYERS and type(layer).__module__ != _QUANTISED_LAYERS:
        return f"is a {type(layer).__module__}.{type(layer).__name__} and no plain LoRA layer"
    if layer.lora_variant or any(layer.lora_bias.values()):
        return "uses DoRA, `lora_bias` or another variant of LoRA"
    if getattr(base, "groups", 1) != 1:
        return "is a grouped convolution"
    if owners[base.weight] != 1:
        return "has a weight that is tied to another layer's, or is computed"
    return None


def _adapters_of(layer: Any) -> Iterator[Adapter]:
    weight = layer.get_base_layer().weight
    active = [] if layer.disable_adapters or layer.merged else layer.active_adapters
    for name, scaling in layer.scaling.items():
        scale = scaling if name in active else 0.0
        if isinstance(layer, lora.Embedding):
            up, down = layer.lora_embedding_B[name], layer.lora_embedding_A[name]
            yield Adapter(weight, up, down, scale, transposed=True)
        else:
            up, down = layer.lora_B[name].weight, layer.lora_A[name].weight
            yield Adapter(weight, up, down, scale, getattr(layer, "fan_in_fan_out", False))
