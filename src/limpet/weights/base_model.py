"""Running a model with its PEFT adapters switched off, without importing PEFT."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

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
