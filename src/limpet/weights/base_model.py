"""Running a model with its PEFT adapters switched off, without importing PEFT."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from limpet.distributed.fsdp import full_tensor
from limpet.errors import BadValueError


def adapted_layers(model: nn.Module) -> list[Any]:
    # PEFT's layers have a flag of this name, and a model of Transformers a method.
    return [m for m in model.modules() if isinstance(getattr(m, "disable_adapters", None), bool)]


def _wrappers(model: nn.Module) -> list[Any]:
    return [m for m in model.modules() if hasattr(type(m), "disable_adapter")]


def has_adapters(model: nn.Module) -> bool:
    return bool(_wrappers(model) or adapted_layers(model))


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """The base model. PEFT's switches also set `requires_grad`, which is put back."""
    if not has_adapters(model):
        raise BadValueError(
            "The model has no PEFT adapter to switch off, so its base is not known. Compare with "
            'the model as it is, by `reference="start"`, or pass the base model itself.'
        )
    with ExitStack() as stack:
        for parameter in model.parameters():
            stack.callback(setattr, parameter, "requires_grad", parameter.requires_grad)
        if wrappers := _wrappers(model):
            stack.enter_context(wrappers[0].disable_adapter())
        for layer in adapted_layers(model):
            if not layer.disable_adapters:
                stack.callback(layer.enable_adapters, True)
                layer.enable_adapters(False)
        yield


def as_reference(model: nn.Module, reference: str) -> AbstractContextManager[None]:
    """Adapters that change nothing are switched off too, which is faster."""
    idle = reference != "base" and has_adapters(model) and runs_as_base(model)
    return adapters_off(model) if reference == "base" or idle else nullcontext()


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
