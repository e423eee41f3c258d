"""Finding the LoRA layers of a PEFT model, without importing PEFT."""

import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from limpet.weights.adapters import Adapter

_PLAIN_CLASSES = ("Linear", "Embedding", "Conv1d", "Conv2d", "Conv3d")
_PLAIN_MODULE, _QUANTISED_MODULE = "peft.tuners.lora.layer", "peft.tuners.lora.bnb"


class AdaptedLayers(NamedTuple):
    """PEFT's layers by module name."""

    plain: dict[str, Any]
    """Those that add `scaling · B A` to a weight that no other layer uses."""
    others: dict[str, str]
    """For each of the rest, why it is not plain."""


def adapted_layers(model: nn.Module) -> AdaptedLayers:
    found = AdaptedLayers({}, {})
    if "peft" not in sys.modules:
        return found
    tuner_layer = sys.modules["peft"].tuners.tuners_utils.BaseTunerLayer
    modules = dict(model.named_modules())
    owners = Counter(p for module in modules.values() for p in module._parameters.values())
    outer: tuple[str, ...] = ()
    for name, layer in modules.items():
        # PEFT's attention layer applies the LoRA layer inside it in its own way.
        if isinstance(layer, tuner_layer) and not name.startswith(outer):
            if reason := _why_not_plain(layer, owners):
                found.others[name], outer = reason, (f"{name}.",)
            else:
                found.plain[name] = layer
    return found


def plain_lora_adapters(model: nn.Module) -> list[Adapter]:
    """Those of the plain LoRA layers. The list is empty if there are none."""
    return [each for layer in adapted_layers(model).plain.values() for each in adapters_of(layer)]


def adapters_of(layer: Any) -> Iterator[Adapter]:
    """Every adapter of a plain LoRA layer. One that is not active has the scale 0."""
    weight = layer.get_base_layer().weight
    active = [] if layer.disable_adapters or layer.merged else layer.active_adapters
    for name, scaling in layer.scaling.items():
        scale = scaling if name in active else 0.0
        if name in layer.lora_embedding_A:
            up, down = layer.lora_embedding_B[name], layer.lora_embedding_A[name]
            yield Adapter(weight, up, down, scale, transposed=True)
        else:
            up, down = layer.lora_B[name].weight, layer.lora_A[name].weight
            yield Adapter(weight, up, down, scale, getattr(layer, "fan_in_fan_out", False))


def _why_not_plain(layer: Any, owners: Counter[Any]) -> str | None:
    base, module, name = layer.get_base_layer(), type(layer).__module__, type(layer).__name__
    if module != _QUANTISED_MODULE and not (module == _PLAIN_MODULE and name in _PLAIN_CLASSES):
        return f"is a {module}.{name} and no plain LoRA layer"
    if layer.lora_variant or any(layer.lora_bias.values()):
        return "uses DoRA, `lora_bias` or another variant of LoRA"
    if getattr(base, "groups", 1) != 1:
        return "is a grouped convolution"
    if owners[base.weight] != 1:
        return "has a weight that is tied to another layer's, or is computed"
    return None
