"""Which weights differ from the base model's, and which layer's inputs each of them multiplies."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from limpet.distributed.fsdp import Shard, local, processes_of, shard_of, sharded_parameters
from limpet.errors import MismatchError
from limpet.support.precision import widen
from limpet.support.quantised import dequantised, is_quantised

Origins = list[tuple[Tensor, Tensor]]
"""Weights of a model, each with the values that undo its change."""

_ADDED_BY_PEFT = re.compile(r"^base_model\.model\.|\.base_layer\b|\.original_module\b")


@dataclass(frozen=True, eq=False)
class Change:
    """Of a sharded weight, it holds this process's shard, and every process calls its methods."""

    shard: Shard
    weight: Tensor
    origin: Tensor
    tuned: Tensor
    """A copy on the CPU."""
    layer: nn.Module | None
    """None unless the weight is a matrix that multiplies one layer's inputs."""

    @classmethod
    def of(cls, weight: Tensor, origin: Tensor, layer: nn.Module | None) -> "Change":
        tuned = local(weight).detach().to("cpu", copy=True)
        return cls(shard_of(weight), local(weight), origin.detach(), tuned, layer)

    def matrix(self, device: torch.device) -> Tensor:
        """tuned - origin, as (outputs, inputs)."""
        change = self.shard.join(widen(self.tuned.to(device)) - self.origin.to(device))
        return change.mT if _is_transposed(self.layer) else change.flatten(1)

    def weights_for(self, matrix: Tensor) -> Tensor:
        change = matrix.mT if _is_transposed(self.layer) else matrix.reshape(self.shard.shape)
        return (self.origin.to(change.device) + self.shard.cut(change)).to(self.tuned)


def find_changes(model: nn.Module, origins: Iterable[tuple[Tensor, Tensor]]) -> list[Change]:
    users: dict[int, list[nn.Module]] = {}
    pairs, changes = list(origins), []
    own = [place for place, (w, o) in enumerate(pairs) if not local(w).equal(o.to(w.device))]
    with sharded_parameters(model):
        for module in model.modules():
            for parameter in module.parameters(recurse=False):
                users.setdefault(id(parameter), []).append(module)
        for place in sorted(processes_of(model).union(dict.fromkeys(own))):
            weight, origin = pairs[place]
            layer, *tied = users.get(id(weight), [model])
            fits = not tied and _multiplies(layer) and layer.weight is weight
            changes.append(Change.of(weight, origin, layer if fits else None))
    return changes


def input_rows(layer: nn.Module, inputs: Tensor) -> Tensor:
    """The vectors that the layer's matrix multiplies, on the last axis."""
    if not isinstance(layer, nn.Conv2d):
        return inputs
    padding: Any = layer.padding
    return nn.functional.unfold(inputs, layer.kernel_size, layer.dilation, padding, layer.stride).mT


def adapter_origins(model: nn.Module) -> Origins:
    """What switches PEFT's active adapters off. Of LoRA, only the lower factor has to change."""
    return [pair for module in model.modules() for pair in _adapter_origins(module)]


def base_origins(model: nn.Module, base: nn.Module) -> Origins:
    """The model's weights and running statistics that differ from the base's."""
    own = {_ADDED_BY_PEFT.sub("", name): value for name, value in _state(model)}
    origins = {}
    for name, origin in _state(base):
        weight = own.get(_ADDED_BY_PEFT.sub("", name))
        if weight is None or weight.shape != origin.shape:
            found = "lacks it" if weight is None else f"has {tuple(weight.shape)}"
            raise MismatchError(
                f"The base's weight {name!r} has shape {tuple(origin.shape)}, and the tuned model "
                f"{found}. Pass the model that it was tuned from, with the same head and "
                "vocabulary. Of a quantised model, only an adapter can be repaired."
            )
        if weight.is_floating_point() and not is_quantised(weight):
            origins[id(weight)] = weight, origin.detach().to(weight.dtype)
    return list(origins.values())


def _state(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from model.named_parameters(remove_duplicate=False)
    saved = model.state_dict().keys()
    yield from ((name, buffer) for name, buffer in model.named_buffers() if name in saved)


def _adapter_origins(layer: Any) -> Iterator[tuple[Tensor, Tensor]]:
    if not isinstance(getattr(layer, "disable_adapters", None), bool):
        return
    for name in layer.active_adapters:
        if name in getattr(layer, "modules_to_save", ()):
            yield from base_origins(layer.modules_to_save[name], layer.original_module)
        if name in getattr(layer, "lora_embedding_A", ()):
            yield _zeroed(layer.lora_embedding_A[name])
        if isinstance(getattr(layer, "lora_A", None), nn.ModuleDict) and name in layer.lora_A:
            yield _zeroed(layer.lora_A[name].weight)
            if layer.lora_B[name].bias is not None:
                yield _zeroed(layer.lora_B[name].bias)
        if name in getattr(layer, "lora_magnitude_vector", ()):
            magnitude = layer.lora_magnitude_vector[name].weight  # of DoRA
            weight = (base := layer.get_base_layer()).weight
            weight = dequantised(base, weight) if is_quantised(weight) else weight.detach()
            weight = weight.mT if _is_transposed(base) or isinstance(base, nn.Embedding) else weight
            yield magnitude, widen(weight).flatten(1).norm(dim=1).view_as(magnitude).to(magnitude)
        if name in getattr(layer, "trainable_tokens_delta", ()) and not layer.tied_adapter:
            rows = layer.get_base_layer().weight[layer.token_indices[name]].detach()
            yield layer.trainable_tokens_delta[name], rows.to(layer.trainable_tokens_delta[name])


def _zeroed(weight: Tensor) -> tuple[Tensor, Tensor]:
    return weight, torch.zeros_like(weight)


def _is_transposed(layer: nn.Module | None) -> bool:
    """Transformers' `Conv1D`, as in GPT-2, is a linear layer with a transposed weight."""
    return type(layer).__name__ == "Conv1D"


def _multiplies(layer: nn.Module) -> bool:
    if isinstance(layer, nn.Conv2d):
        return layer.groups == 1 and not isinstance(layer.padding, str)
    return isinstance(layer, nn.Linear) or _is_transposed(layer)
