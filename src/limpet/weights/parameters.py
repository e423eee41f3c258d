"""Parameters by name, the same with and without compile, checkpoint and parallel wrappers."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any

from torch import Tensor, nn

from limpet.distributed.fsdp import local, refuse_other_sharding
from limpet.distributed.replicas import is_parallel_wrapper
from limpet.errors import BadTypeError, BadValueError
from limpet.support.quantised import dequantised, is_quantised

_CHECKPOINTED = "_checkpoint_wrapped_module"


def _get(members: Mapping[str, Any], name: str) -> Any:
    return members[name] if name in members else None  # noqa: SIM401 (TorchScript's lack `get`)


def unwrap(module: nn.Module) -> nn.Module:
    while True:
        children = module._modules
        inner = _get(children, "_orig_mod")
        if inner is None and _CHECKPOINTED in children:
            inner = children[_CHECKPOINTED]
        if inner is None and "module" in children and is_parallel_wrapper(module):
            inner = children["module"]
        if inner is None:
            return module
        module = inner


def _every_name(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    module = unwrap(module)
    for name, parameter in module._parameters.items():
        if parameter is not None:
            yield prefix + name, parameter
    for name, child in module._modules.items():
        if child is not None:
            yield from _every_name(child, f"{prefix}{name}.")


def named_parameters(model: nn.Module) -> dict[str, Tensor]:
    """Each parameter once, under its first name."""
    first_names: dict[Tensor, str] = {}
    for name, parameter in _every_name(model):
        first_names.setdefault(parameter, name)
    return {name: parameter for parameter, name in first_names.items()}


def tied_names(model: nn.Module) -> dict[str, list[str]]:
    """All the names of each parameter that has several, under its first."""
    names: dict[Tensor, list[str]] = {}
    for name, parameter in _every_name(model):
        names.setdefault(parameter, []).append(name)
    return {each[0]: each for each in names.values() if len(each) > 1}


@cache
def _split(name: str) -> tuple[list[str], str]:
    *path, last = name.split(".")
    return [step for step in path if step != _CHECKPOINTED], last


def _owner(model: nn.Module, name: str) -> nn.Module | None:
    module = unwrap(model)
    for step in _split(name)[0]:
        child = _get(module._modules, step)
        if child is None:
            return None
        module = unwrap(child)
    return module


def find(model: nn.Module, name: str) -> Tensor | None:
    """The parameter of that name. It runs at every step, so it does not list the whole model."""
    module = _owner(model, name)
    return None if module is None else _get(module._parameters, _split(name)[1])


def values_of(model: nn.Module, name: str) -> Tensor:
    """The parameter's values: this process's shard, dequantised if need be."""
    parameter = find(model, name)
    assert parameter is not None
    if is_quantised(parameter):
        return dequantised(_owner(model, name), parameter)
    return local(parameter)


def own_names(model: nn.Module, names: Iterable[str], argument: str) -> list[str]:
    """The names as `named_parameters` has them: without wrappers, and one for tied weights."""
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise BadTypeError(f"`{argument}` must be a list of names, but got {names!r}.")
    first_names = {parameter: name for name, parameter in named_parameters(model).items()}
    known = dict(model.named_parameters(remove_duplicate=False)) | dict(_every_name(model))
    found = []
    for name in names:
        if not isinstance(name, str):
            raise BadTypeError(
                f"`{argument}` must be names, but holds a {type(name).__name__}. Take them from "
                "model.named_parameters()."
            )
        found.append(first_names[known[name]] if name in known else name)
    return found


def unknown_name(name: str, known: Iterable[str], where: str) -> ValueError:
    nearest = difflib.get_close_matches(name, list(known), n=1)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else "Check its spelling."
    return BadValueError(f"There is no parameter {name!r} {where}. {hint}")


def select(model: nn.Module, names: Iterable[str] | None) -> dict[str, Tensor]:
    """The named parameters in the model's order, or else every trainable one."""
    refuse_other_sharding(model)
    everything = named_parameters(model)
    if names is None:
        wanted = {name for name, parameter in everything.items() if parameter.requires_grad}
    else:
        wanted = set(own_names(model, names, "parameters"))
    if unknown := wanted - everything.keys():
        raise unknown_name(min(unknown), everything, "in the model")
    if not wanted:
        raise BadValueError(
            "There is no parameter to measure. Unfreeze some, or name them in `parameters=`."
        )
    selected = {name: parameter for name, parameter in everything.items() if name in wanted}
    for name, parameter in selected.items():
        if not (is_quantised(parameter) and isinstance(_owner(model, name), nn.Linear)):
            _require_ordinary(name, parameter)
    return selected


def _require_ordinary(name: str, parameter: Tensor) -> None:
    if nn.parameter.is_lazy(parameter) or parameter.is_meta:
        raise BadValueError(
            f"The parameter {name!r} has no values yet. Initialise the model first."
        )
    if not parameter.is_floating_point():
        raise BadTypeError(
            f"The parameter {name!r} has dtype {parameter.dtype}, and limpet needs real "
            "floating-point values. Leave it out with `parameters=`."
        )


def require_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise BadTypeError(
            f"`model` must be a torch.nn.Module, but got {type(model).__name__}. Pass the model "
            "itself, not its parameters."
        )
