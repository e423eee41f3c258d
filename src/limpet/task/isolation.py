"""Measuring a model in evaluation mode, and leaving everything as it was."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from limpet.errors import UnsupportedError
from limpet.support.modes import evaluating
from limpet.task.checkpointing import checkpoints_in_force


@contextmanager
def isolated(
    model: nn.Module, parameters: Iterable[Tensor], *, whole_batches: bool = False
) -> Iterator[None]:
    """Evaluation mode with a plain autograd graph, whatever mode the caller is in."""
    if not whole_batches:
        _refuse_batch_statistics(model)
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(_unchanged_weights(model))
        stack.enter_context(evaluating(model))
        for parameter in parameters:
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_()
            if hooks := parameter._backward_hooks:  # such as training's gradient clipping
                stack.callback(hooks.update, hooks.copy())
                hooks.clear()

        if any(isinstance(module, nn.RNNBase) for module in model.modules()):
            # A fused kernel is one opaque node, and cuDNN's has no backward in evaluation mode.
            for backend in (torch.backends.cudnn, torch.backends.mkldnn):
                stack.callback(setattr, backend, "enabled", backend.enabled)
                backend.enabled = False  # type: ignore[attr-defined]
        # In evaluation mode, an encoder whose first layer is frozen would turn to nested tensors.
        mha = torch.backends.mha
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        stack.enter_context(checkpoints_in_force(model))
        yield


@contextmanager
def _unchanged_weights(model: nn.Module) -> Iterator[None]:
    def checksums() -> dict[str, Tensor]:
        named = model.named_parameters()
        return {name: _checksum(p.detach()) for name, p in named if not p.is_meta}

    before = checksums()
    yield
    for name, checksum in checksums().items():
        if name in before and not torch.equal(checksum, before[name]):
            raise UnsupportedError(
                f"The model rewrote its parameter {name!r} when it ran in evaluation mode, so the "
                "curvature would not belong to the weights that it trains with. Turn that off."
            )


def _checksum(values: Tensor) -> Tensor:
    if values.is_floating_point() and values.itemsize == 1:  # float8 has no sum
        values = values.view(torch.uint8)
    return values.sum().nan_to_num()


def _refuse_batch_statistics(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.running_mean is None:
            raise UnsupportedError(
                f"The batch norm {name!r} ({type(module).__name__}) keeps no running statistics, "
                "so it couples the examples of a batch and no example has a gradient of its own. "
                "Use track_running_stats=True, GroupNorm or LayerNorm, or pass "
                "`whole_batches=True` to measure each batch as it is."
            )
