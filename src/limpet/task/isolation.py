"""Measuring a model in evaluation mode, and leaving everything as it was."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction


@contextmanager
def isolated(model: nn.Module, parameters: Iterable[Tensor]) -> Iterator[None]:
    """Evaluation mode with a plain autograd graph, whatever mode the caller is in."""
    _refuse_batch_statistics(model)
    devices = {parameter.device for parameter in model.parameters()}
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.random.fork_rng([d.index for d in devices if d.type == "cuda"]))
        for kind in {device.type for device in devices}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        if "torch._dynamo" in sys.modules:  # if not, nothing is compiled, and importing it is slow
            stack.enter_context(torch.compiler.set_stance("force_eager"))

        stack.enter_context(_unchanged_weights(model))
        _enter_evaluation_mode(stack, model)
        for module in model.modules():
            _keep_tensors(stack, module)
        for parameter in parameters:
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_()
            if hooks := parameter._backward_hooks:  # they clip or mask what training applies
                stack.callback(hooks.update, hooks.copy())
                hooks.clear()

        if any(isinstance(module, nn.RNNBase) for module in model.modules()):
            # The fused kernels hide their steps, and cuDNN's has no backward in evaluation mode.
            for backend in (torch.backends.cudnn, torch.backends.mkldnn):
                stack.callback(setattr, backend, "enabled", backend.enabled)
                backend.enabled = False  # type: ignore[attr-defined]
        # A reentrant checkpoint keeps its parameters out of the graph, so run its function plainly.
        if "apply" not in vars(CheckpointFunction):
            CheckpointFunction.apply = staticmethod(_run_plainly)  # type: ignore[method-assign]
            stack.callback(delattr, CheckpointFunction, "apply")
        yield


def _enter_evaluation_mode(stack: ExitStack, model: nn.Module) -> None:
    """Sets the flags directly, for an overridden `eval()` may merge an adapter out of the graph."""
    training = [module for module in model.modules() if module.training]
    for module in model.modules():
        stack.callback(setattr, module, "training", module.training)
    for module in training:
        if type(module).train is not nn.Module.train and _takes_mode(module.train):
            stack.callback(module.train, True)  # it may have caches of evaluation mode to clear
        module.training = False


def _takes_mode(train: Callable[..., Any]) -> bool:
    """Some models use the name `train` for their training loop."""
    return any(
        first.name == "mode" or first.default is True or first.kind is first.VAR_POSITIONAL
        for first in list(inspect.signature(train).parameters.values())[:1]
    )


@contextmanager
def _unchanged_weights(model: nn.Module) -> Iterator[None]:
    def checksums() -> dict[str, Tensor]:
        named = model.named_parameters()
        return {name: p.detach().sum().nan_to_num() for name, p in named if not p.is_meta}

    before = checksums()
    yield
    for name, checksum in checksums().items():
        if name in before and not torch.equal(checksum, before[name]):
            raise ValueError(
                f"The model rewrote its parameter {name!r} when it ran in evaluation mode, so the "
                "curvature would not belong to the weights that it trains with. Turn that off."
            )


def _run_plainly(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
    return function(*args)


def _keep_tensors(stack: ExitStack, module: nn.Module) -> None:
    """Some modules write to their buffers even in evaluation mode, and `max_norm` to a weight."""
    for name, buffer in module._buffers.items():
        if buffer is not None and not nn.parameter.is_lazy(buffer):
            stack.callback(_restore_buffer, module, name, buffer, buffer.detach().clone())
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
        stack.callback(module.weight.data.copy_, module.weight.detach().clone())


def _restore_buffer(module: nn.Module, name: str, buffer: Tensor, values: Tensor) -> None:
    current = getattr(module, name, None)
    # A cache that has grown stays: the module remembers its new size elsewhere too.
    if current is not None and current.shape == values.shape == buffer.shape:
        module._buffers[name] = buffer
        if buffer.layout == torch.strided and not torch.equal(buffer, values):
            buffer.data.copy_(values)


def _refuse_batch_statistics(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.running_mean is None:
            raise ValueError(
                f"The batch norm {name!r} ({type(module).__name__}) keeps no running statistics, "
                "so it couples the examples of a batch and no example has a gradient of its own. "
                "Use track_running_stats=True, or GroupNorm or LayerNorm."
            )
