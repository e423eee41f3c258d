"""Running a model in evaluation mode, and leaving its modes and buffers as they were."""

import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from limpet.support.precision import autocast_off

# With this flag, evaluation mode makes a 4-bit layer of bitsandbytes repack its weight permanently.
_REPACKS = "support_avx512bf16_for_cpu"
_FLAGS = ("training", _REPACKS)
_ONLY_SET_FLAGS = (nn.Module.__module__, "transformers.modeling_utils")
_CONTAINERS = (dict, OrderedDict, list, set)


def every_module(model: nn.Module) -> list[nn.Module]:
    """For each training step, where `modules()` is slow: it names every module on its way."""
    found, seen = [model], {model, None}
    for module in found:
        for child in module._modules.values():
            if child not in seen:
                seen.add(child)
                found.append(child)  # type: ignore[arg-type]
    return found


@contextmanager
def evaluating(model: nn.Module, copy_buffers: bool = True) -> Iterator[list[str]]:
    """Evaluation mode, without autocast or compilation. The random state is restored after.

    Afterwards the list names the buffers that were written and restored. If there were none, a
    caller may skip their copies the next time: quantised weights can be buffers.
    """
    written: list[str] = []
    modules = every_module(model)
    devices = {p.device for m in modules for p in m._parameters.values() if p is not None}
    with ExitStack() as stack:
        stack.enter_context(forked_rng(devices))
        stack.enter_context(autocast_off({device.type for device in devices}))
        if "torch._dynamo" in sys.modules:  # if not, nothing is compiled, and importing it is slow
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        _enter_evaluation_mode(stack, modules)
        for module in modules:
            _keep_tensors(stack, module, written if copy_buffers else None)
        yield written


@contextmanager
def evaluation_flags(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Only the flags that `evaluating` sets, which is quick."""
    flags = [(own, name) for own in map(vars, modules) for name in _FLAGS if own.get(name)]
    for own, name in flags:
        own[name] = False
    try:
        yield
    finally:
        for own, name in flags:
            own[name] = True


@contextmanager
def wrapped_forwards(modules: Iterable[nn.Module], run: Callable[..., Any]) -> Iterator[None]:
    """Each module's `forward` becomes `run(forward, ...)`. Hooks would miss an interrupt."""
    with ExitStack() as stack:
        for module in modules:
            own, wrapped = vars(module), partial(run, module.forward)
            vars(wrapped)["__wrapped__"] = module.forward  # for `inspect.signature`
            if "forward" in own:
                stack.callback(own.__setitem__, "forward", own["forward"])
            else:
                stack.callback(own.pop, "forward", None)
            own["forward"] = wrapped
        yield


def forked_rng(devices: Iterable[torch.device]) -> AbstractContextManager[Any]:
    """Restores torch's random state afterwards, on the CPU and on these devices."""
    return torch.random.fork_rng([device.index for device in devices if device.type == "cuda"])


@contextmanager
def kept_attributes(model: nn.Module) -> Iterator[None]:
    """Restores each module's attributes afterwards, and the contents of its containers."""
    containers: list[Any] = [vars(module) for module in model.modules()]
    containers += [v for own in containers for v in own.values() if type(v) in _CONTAINERS]
    copies = [container.copy() for container in containers]
    try:
        yield
    finally:
        for container, contents in zip(containers, copies, strict=True):
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)


def _enter_evaluation_mode(stack: ExitStack, modules: list[nn.Module]) -> None:
    """Sets the flags directly: an overridden `eval()` may merge adapters into the weights."""
    stack.callback(_set_modes, [(module, module.training) for module in modules])
    for module in modules:
        is_overridden = getattr(type(module).train, "__module__", None) not in _ONLY_SET_FLAGS
        if module.training and is_overridden and takes_mode(module.train):
            stack.callback(module.train, True)  # it may have caches of evaluation mode to clear
    stack.enter_context(evaluation_flags(modules))
    _set_modes((module, False) for module in modules)  # a scripted one keeps its flag elsewhere


def _set_modes(modes: Iterable[tuple[nn.Module, bool]]) -> None:
    for module, training in modes:
        if module.training != training:
            module.training = training


def takes_mode(train: Callable[..., Any]) -> bool:
    """Some models use the name `train` for their training loop."""
    return any(
        first.name == "mode" or first.default is True or first.kind is first.VAR_POSITIONAL
        for first in list(inspect.signature(train).parameters.values())[:1]
    )


def _keep_tensors(stack: ExitStack, module: nn.Module, written: list[str] | None) -> None:
    """Some modules write to their buffers even in evaluation mode, and `max_norm` to a weight."""
    for name, buffer in module._buffers.items():
        if written is not None and buffer is not None and not nn.parameter.is_lazy(buffer):
            stack.callback(_restore_buffer, module, name, buffer, buffer.detach().clone(), written)
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
        stack.callback(module.weight.data.copy_, module.weight.detach().clone())


def _restore_buffer(
    module: nn.Module, name: str, buffer: Tensor, values: Tensor, written: list[str]
) -> None:
    current = getattr(module, name, None)
    if current is not buffer:
        written.append(name)
    # A cache that has grown stays: the module records its new size elsewhere too.
    if current is not None and current.shape == values.shape == buffer.shape:
        module._buffers[name] = buffer
        if buffer.layout == torch.strided and not torch.equal(buffer, values):
            buffer.data.copy_(values)
            written.append(name)
