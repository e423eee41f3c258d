"""The LoRA adapters of a PEFT model, for `Penalty(..., adapters=)`."""

from typing import Any

from torch import nn

from limpet import Adapter
from limpet.errors import BadValueError, UnsupportedError
from limpet.integrations.extras import from_extra
from limpet.weights.lora import adapted_layers, adapters_of

with from_extra("transformers"):
    from peft.tuners.lora import LoraLayer


def lora_adapters(model: nn.Module) -> list[Adapter]:
    """The model's LoRA adapters, for `Penalty(..., adapters=lora_adapters)`.

    The penalty then measures each frozen base weight W and holds `W + Σ scaling · B A` over the
    active adapters. It equals the penalty on the merged model. A 4-bit or 8-bit base of
    bitsandbytes gives the answer of its dequantised copy.

    An adapted layer of another form (trainable tokens, the experts of a mixture, DoRA, a tied
    weight) is left out, so its trainable parameters are held like any others. A model that has
    only such layers is refused.

    Example:
        >>> from peft import LoraConfig, get_peft_model
        >>> pretrained = torch.nn.Sequential(torch.nn.Linear(4, 3))
        >>> model = get_peft_model(pretrained, LoraConfig(r=2, target_modules=["0"]))
        >>> fisher = limpet.KroneckerFisher()
        >>> penalty = limpet.Penalty(model, fisher, strength=100.0, adapters=lora_adapters)
        >>> penalty.consolidate([torch.randn(8, 4)])  # and then train the adapter
        >>> list(penalty.importance())
        ['base_model.model.0.base_layer.weight']

    Reference: Hu et al., "LoRA: low-rank adaptation of large language models", 2021.
    """
    plain, others = adapted_layers(model)
    for name, reason in others.items():
        if not plain or _mixes_variants(model.get_submodule(name)):
            raise UnsupportedError(
                f"The adapted layer {name!r} {reason}, so the change to its weight is not "
                "scaling · B A. Leave `adapters=` out to hold the adapter's own parameters, or "
                "train under `max_drift`."
            )
    if not plain:
        raise BadValueError(
            "The model has no LoRA layer. Create the penalty after `get_peft_model`, or leave "
            "`adapters=` out."
        )
    return [adapter for layer in plain.values() for adapter in adapters_of(layer)]


def _mixes_variants(layer: Any) -> bool:
    """A penalty may hold its base weight for the plain adapter, and would miss the other."""
    if not isinstance(layer, LoraLayer):
        return False
    return len({name in layer.lora_variant or layer.lora_bias[name] for name in layer.r}) > 1
