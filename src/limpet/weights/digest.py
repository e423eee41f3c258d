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
from limpet.weights.base_model import adapted_layers, runs_as_base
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
