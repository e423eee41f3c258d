"""FSDP2: the shards of a weight, and the units that `fully_shard` made."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, distributed, nn

from limpet.distributed.processes import Processes
from limpet.errors import BadValueError, UnsupportedError
from limpet.support.quantised import is_quantised, true_shape


@dataclass(frozen=True)
class Shard:
    """This process's shard of a weight: slice `index` of `count` along one axis, perhaps empty."""

    shape: tuple[int, ...]
    """Of the unsharded weight."""
    axis: int = 0
    index: int = 0
    count: int = 1
    is_first_copy: bool = True
    """Several processes may hold the same shard. A sum over all of them counts the first."""
    mesh: Any = field(default=None, repr=False)
    """Of the processes that hold the other shards."""

    @property
    def _longest(self) -> int:
        return -(-self.shape[self.axis] // self.count)

    @property
    def own_shape(self) -> tuple[int, ...]:
        return tuple(self.cut(torch.empty(self.shape, device="meta")).shape)

    def cut(self, full: Tensor, axis: int | None = None) -> Tensor:
        """A view of the shard of a tensor whose `axis` runs along the weight's sharded one.

        Of a shorter one, such as the weight before it grew, that is the shard's leading part.
        """
        if self.count == 1:
            return full
        axis = self.axis if axis is None else axis
        start = min(self.index * self._longest, full.shape[axis])
        return full.narrow(axis, start, min(self._longest, full.shape[axis] - start))

    def cut_copy(self, full: Tensor, axis: int | None = None) -> Tensor:
        """The same in memory of its own, so that the full tensor can be freed."""
        return self.cut(full, axis).clone(memory_format=torch.contiguous_format)

    def join(self, part: Tensor, axis: int | None = None, *, to: int | None = None) -> Tensor:
        """The inverse of `cut`, which every process calls.

        With `to`, a global rank, only that process gets the full tensor. The rest get their shard.
        """
        if self.count == 1:
            return part
        group, axis = self.mesh.get_group(), self.axis if axis is None else axis
        if to is not None and to not in distributed.get_process_group_ranks(group):
            return part
        rows = part.detach().movedim(axis, 0)
        receives = is_receiver(to)
        size = (self.count if receives else 1, self._longest, *rows.shape[1:])
        pieces = rows.new_empty(size, device=self.mesh.device_type)
        own = self.index if receives else 0
        pieces[own, : len(rows)] = rows
        if pieces.numel():
            raw = list(pieces.flatten(1).view(torch.uint8))  # a backend may lack the dtype
            if to is None:
                distributed.all_gather(raw, raw[own], group=group)
            else:
                distributed.gather(raw[own], raw if receives else None, to, group=group)
        if not receives:
            return part
        return pieces.flatten(0, 1)[: self.shape[self.axis]].movedim(0, axis).contiguous()


def is_receiver(to: int | None) -> bool:
    """Whether `Shard.join` with this `to` returns the full tensor in this process."""
    return to in (None, distributed.get_rank())


def local(tensor: Tensor) -> Tensor:
    """What this process holds of a tensor, in the same memory."""
    return tensor._local_tensor if is_distributed(tensor) else tensor  # type: ignore[attr-defined]


def is_distributed(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and no DTensor without
    return module is not None and isinstance(tensor, module.DTensor)


def full_tensor(tensor: Any) -> Tensor:
    """The unsharded values, detached. If it is sharded, every process calls it."""
    return tensor.detach().full_tensor() if is_distributed(tensor) else tensor.detach()


def distribute_like(parameter: Any, part: Tensor) -> Tensor:
    """The tensor that is sharded as the parameter is, and of which this process holds `part`."""
    if not is_distributed(parameter):
        return part
    from torch.distributed.tensor import DTensor

    mesh, placements = parameter.device_mesh, parameter.placements
    tensor = DTensor.from_local(
        part.contiguous(), mesh, placements, shape=parameter.shape, stride=parameter.stride()
    )
    return tensor.to(parameter.device)  # an offloaded one is not on its mesh's device


def shard_for(parameter: Any, values: Any) -> Tensor:
    """The part of full or sharded values that matches this process's shard of a parameter."""
    if is_distributed(values):
        if is_distributed(parameter) and shard_of(values) == shard_of(parameter):
            return local(values)
        values = full_tensor(values)
    return shard_of(parameter).cut(values)


def shard_of(tensor: Any) -> Shard:
    """A tensor that is not sharded is its own single shard."""
    if not is_distributed(tensor):
        return Shard(tuple(tensor.shape))
    mesh, shape = tensor.device_mesh, tuple(tensor.shape)
    places = list(zip(tensor.placements, mesh.get_coordinate(), strict=True))
    is_first = not any(index for placement, index in places if placement.is_replicate())
    for dimension, (placement, index) in enumerate(places):
        if placement.is_shard():
            own = mesh if mesh.ndim == 1 else mesh[mesh.mesh_dim_names[dimension]]
            return Shard(shape, placement.dim, index, own.size(), is_first, own)
    return Shard(shape, is_first_copy=is_first)


class Unit:
    """The parameters that one call of `fully_shard` took, as far as they are in the model."""

    def __init__(self, state: Any, managed: list[Any], *, is_outermost: bool) -> None:
        self._state = state
        self._managed = managed
        self.is_outermost = is_outermost
        """It is the model or contains it, so its weights may be used at any time."""
        self.parameters: list[Tensor] = [each.sharded_param for each in managed]
        self.modules: tuple[nn.Module, ...] = state._modules
        self.device: torch.device = state._device

    @property
    def is_replaced(self) -> bool:
        return "_pre_forward" in vars(self._state)

    @contextmanager
    def replaced(
        self,
        proxies: Mapping[Tensor, Tensor],
        enter: Callable[[], Any],
        leave: Callable[[], Any],
    ) -> Iterator[None]:
        """Disables FSDP's hooks and installs the proxies. A forward calls `enter` and `leave`."""
        state = self._state
        with ExitStack() as undo:
            for each in self._managed:
                undo.callback(each._setattr_on_modules, _installed(each))
                each._setattr_on_modules(proxies[each.sharded_param])
            for handles in (state._pre_forward_hook_handle, state._post_forward_hook_handle):
                for handle in getattr(handles, "handles", [handles]):
                    hooks = handle.hooks_dict_ref()
                    undo.callback(hooks.__setitem__, handle.id, hooks[handle.id])
                    hooks[handle.id] = lambda *_: None
            for module in self.modules:
                undo.enter_context(
                    module.register_forward_pre_hook(lambda *_: enter(), prepend=True)
                )
                undo.enter_context(
                    module.register_forward_hook(lambda *_: leave(), always_call=True)
                )
            # What `register_fsdp_forward_method` calls in place of the hooks.
            state._pre_forward = lambda _, args, kwargs: (enter(), (args, kwargs))[1]
            state._post_forward = lambda _, __, outputs: (leave(), outputs)[1]
            undo.callback(delattr, state, "_pre_forward")
            undo.callback(delattr, state, "_post_forward")
            yield


@dataclass(frozen=True, eq=False)
class Sharding:
    """How a model is sharded. Read its parameters inside `sharded_parameters`."""

    units: list[Unit]

    @staticmethod
    def of(model: nn.Module) -> "Sharding | None":
        """None if `fully_shard` has taken none of its parameters."""
        if not (states := _states()):
            return None
        modules, units = {module: place for place, module in enumerate(model.modules())}, []
        for state in sorted(states, key=lambda state: modules.get(state._modules[0], -1)):
            managed = [p for p in _managed(state) if p._module_info.module in modules]
            if managed or any(module in modules for module in state._modules):
                inside = all(module in modules and module is not model for module in state._modules)
                units.append(Unit(state, managed, is_outermost=not (inside and managed)))
        units.sort(key=lambda unit: not unit.parameters)  # a root may have only its hooks
        return Sharding(units) if units and units[0].parameters else None

    @cached_property
    def group(self) -> Any:
        """Of all the processes that hold a part of the model, or a copy of one."""
        mesh = self.units[0].parameters[0].device_mesh  # type: ignore[attr-defined]
        if mesh.ndim > 1 and mesh.size() == distributed.get_world_size():
            return distributed.group.WORLD
        return (mesh if mesh.ndim == 1 else mesh._flatten()).get_group()

    def shard(self, parameter: Tensor) -> Shard:
        """A parameter that FSDP ignores is a single shard, which every process holds."""
        if is_distributed(parameter):
            return shard_of(parameter)
        return Shard(tuple(true_shape(parameter)), is_first_copy=self.group.rank() == 0)

    def reshard(self) -> None:
        """Drops the unsharded copies that FSDP may keep, which miss a change to the shards."""
        for unit in self.units:
            for group in _groups(unit._state):
                group.reshard()


def is_sharded(model: nn.Module) -> bool:
    """Whether `fully_shard` has sharded any of its parameters.

    Example:
        >>> from limpet.extend import is_sharded
        >>> is_sharded(torch.nn.Linear(4, 3))
        False
    """
    return Sharding.of(model) is not None


def processes_of(model: nn.Module, group: Any = None) -> Processes:
    """Those of a sharded model, or else those of the user's group."""
    given = Processes(group)
    if (sharding := Sharding.of(model)) is None:
        return given
    ranks = distributed.get_process_group_ranks
    if group is not None and sorted(ranks(group)) != sorted(ranks(sharding.group)):
        raise BadValueError(
            f"The model is sharded over the processes {ranks(sharding.group)}, but `group` holds "
            f"{ranks(group)}. Leave `group` out: a sharded model brings its own."
        )
    return Processes(sharding.group)


def sharded_parameters(model: nn.Module) -> AbstractContextManager[Any]:
    """Installs the sharded parameters. After a forward pass, FSDP leaves unsharded copies there."""
    unsharded = [each for state in _states() for each in _managed(state, unsharded=True)]
    if not unsharded:
        return nullcontext()
    undo, modules = ExitStack(), set(model.modules())
    for each in unsharded:
        if each._module_info.module in modules:
            undo.callback(each._setattr_on_modules, _installed(each))
            each._setattr_on_modules(each.sharded_param)
    return undo


def _states() -> list[Any]:
    """All in this process, since a submodule has no link to the unit that contains it."""
    registry = sys.modules.get("torch.distributed._composable_state")
    if registry is None or not registry._module_state_mapping:
        return []
    states = dict.fromkeys(state() for state in registry._module_state_mapping.values())
    return [state for state in states if hasattr(state, "_mp_policy")]


def _groups(state: Any) -> list[Any]:
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def _managed(state: Any, *, unsharded: bool = False) -> list[Any]:
    groups = (group for group in _groups(state) if not (unsharded and group.is_sharded))
    return [each for group in groups for each in group.fsdp_params]


def _installed(managed: Any) -> Tensor:
    return managed._module_info.module._parameters[managed._module_info.param_name]


def refuse_other_sharding(model: nn.Module) -> None:
    """Raises for any sharding other than FSDP2 on one mesh."""
    sharding = Sharding.of(model)
    if sharding is not None and sharding.units[0].is_replaced:
        raise UnsupportedError(
            "Inside `whole_weights`, only run the model. Make this call outside."
        )
    managed = (
        {_installed(p): p for unit in sharding.units for p in unit._managed} if sharding else {}
    )
    first = next(iter(managed.values()), None)
    for name, module in model.named_modules():
        if any(base.__name__ == "FullyShardedDataParallel" for base in type(module).__mro__):
            raise _refusal(f"The module {name!r}" if name else "The model", "FSDP1")
    for name, parameter in model.named_parameters():
        what, own = f"The parameter {name!r}", managed.get(parameter)
        if hasattr(parameter, "ds_id"):
            raise _refusal(what, "DeepSpeed ZeRO-3", "Use ZeRO stage 1 or 2, or `fully_shard`.")
        if hasattr(parameter, "_is_flat_param") or hasattr(parameter, "_fsdp_flattened"):
            raise _refusal(what, "FSDP1")
        if is_distributed(parameter) if own is None else own.is_dtensor:
            raise _refusal(what, "tensor parallelism", "Use `fully_shard` (FSDP2) alone.")
        if own is None or first is None:
            continue
        if own.sharded_param.device_mesh != first.sharded_param.device_mesh:
            raise _refusal(what, "FSDP2, on a mesh of its own", "Give every unit the same mesh.")
        layer = own._module_info.module
        if own._module_info.param_name == "weight" and (
            is_quantised(local(parameter)) or type(layer).__module__.startswith("bitsandbytes")
        ):
            remedy = "Pass the quantised weights to `fully_shard` as `ignored_params`."
            raise _refusal(what, "FSDP2, although it is quantised", remedy)


def refuse_any_sharding(model: nn.Module, remedy: str) -> None:
    if is_sharded(model):
        raise UnsupportedError(
            f"The model is sharded (FSDP2), and must be unsharded here. {remedy}"
        )


def _refusal(what: str, how: str, remedy: str = "Use `fully_shard` (FSDP2).") -> UnsupportedError:
    return UnsupportedError(f"{what} is sharded ({how}), which limpet does not support. {remedy}")
