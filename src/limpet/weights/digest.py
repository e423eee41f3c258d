"""A hash of the function that a model computes, to key what is cached for it."""

import hashlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from limpet.distributed.fsdp import full_tensor
from limpet.support.tensors import raw_bytes
from limpet.weights.base_model import adapted_layers
from limpet.weights.parameters import unwrap

_TENSORS_AT_ONCE = 8
_WRAPPERS = re.compile(
    r"\b(base_model\.model|base_layer|original_module|_orig_mod|_checkpoint_wrapped_module)\."
)
_OF_AN_ADAPTER = re.compile(r"\b(lora_\w+|modules_to_save)\.")
_IRRELEVANT_SETTINGS = {"_name_or_path", "use_cache", "architectures", "dtype"}


def model_digest(model: nn.Module) -> str:
    """Of the weights, their dtypes and device types, and the config of a Transformers model.

    A model whose adapters change nothing has its base's digest. If it is sharded, every process
    calls this.
    """
    model = unwrap(model)
    base_only = runs_as_base(model)
    named = {
        unwrapped_name(name): tensor
        for name, tensor in model.state_dict().items()
        if isinstance(tensor, Tensor) and not (base_only and is_of_an_adapter(name))
    }
    names, hashes = sorted(named), list[str]()
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for first in range(0, len(names), _TENSORS_AT_ONCE):
            tensors = [full_tensor(named[name]) for name in names[first : first + _TENSORS_AT_ONCE]]
            hashes += pool.map(_hash, tensors)
    devices = sorted({tensor.device.type for tensor in named.values()})
    described = [names, hashes, devices, _config(model), [] if base_only else _adapters(model)]
    return hashlib.sha256(json.dumps(described, default=_plain).encode()).hexdigest()


def unwrapped_name(name: str) -> str:
    """A weight's name without what PEFT, compiling and checkpointing add to it."""
    return _WRAPPERS.sub("", name)


def is_of_an_adapter(name: str) -> bool:
    return bool(_OF_AN_ADAPTER.search(name))


def runs_as_base(model: nn.Module) -> bool:
    """Whether it has no PEFT adapter, or only such as are switched off or are a fresh LoRA."""
    return not learns_a_prompt(model) and all(map(_changes_nothing, adapted_layers(model)))


def learns_a_prompt(model: nn.Module) -> bool:
    """Whether PEFT puts learned tokens, or their keys and values, before each input."""
    wrappers: list[Any] = [m for m in model.modules() if hasattr(type(m), "active_peft_config")]
    return any(
        each.active_peft_config.is_prompt_learning and each.has_active_enabled_adapter
        for each in wrappers
    )


def _changes_nothing(layer: Any) -> bool:
    if getattr(layer, "merged", False):
        return False
    if layer.disable_adapters:
        return True
    if hasattr(layer, "modules_to_save"):
        originals = list(layer.original_module.parameters())
        return all(
            mine.dtype == original.dtype and torch.equal(full_tensor(mine), full_tensor(original))
            for copy in layer.modules_to_save.values()
            for mine, original in zip(copy.parameters(), originals, strict=True)
        )
    if not hasattr(layer, "lora_B") or layer.lora_variant:  # a variant, such as DoRA, does more
        return False
    zeros = (*layer.lora_B.parameters(), *layer.lora_embedding_A.values())
    return not any(full_tensor(factor).any() for factor in zeros)


def _hash(tensor: Tensor) -> str:
    digest = hashlib.sha256(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    digest.update(raw_bytes(tensor))
    return digest.hexdigest()


def _config(model: nn.Module) -> list[Any]:
    inner: Any = next((m for m in model.modules() if hasattr(type(m), "config_class")), None)
    if inner is None:
        return [str(model)]
    settings = inner.config.to_dict()
    return [
        type(inner).__name__.removeprefix("FSDP"),
        {name: settings[name] for name in sorted(settings.keys() - _IRRELEVANT_SETTINGS)},
    ]


def _adapters(model: nn.Module) -> list[Any]:
    return [
        [layer.disable_adapters, layer.active_adapters, getattr(layer, "scaling", None)]
        for layer in adapted_layers(model)
    ]


def _plain(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value)
