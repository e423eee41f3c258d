"""Running statistics, which change a model's outputs although no gradient moves them."""

from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from limpet.weights.parameters import require_module, unwrap


def layers_with_statistics(model: nn.Module) -> dict[str, nn.Module]:
    return {
        name: module
        for name, module in unwrap(model).named_modules()
        if isinstance(module, _NormBase) and module.running_mean is not None
    }


def freeze_statistics(model: nn.Module) -> ExitStack:
    """Freeze the running statistics of batch norm and instance norm, whatever `train()` says.

    Those layers then normalise as they do in evaluation mode, and their weights and biases go on
    training. It lasts until the result's `close()`, or to the end of a `with` block.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3))
        >>> with limpet.freeze_statistics(model):  # once the first task is finished
        ...     _ = model.train()(torch.randn(8, 4))
        >>> model[1].running_mean
        tensor([0., 0., 0.])
    """
    require_module(model)
    undo = ExitStack()
    for layer in layers_with_statistics(model).values():
        undo.callback(lambda layer=layer: layer.train(model.training))  # type: ignore[misc]
        undo.callback(layer.register_forward_pre_hook(_evaluate).remove)
        layer.training = False
    return undo


def _evaluate(layer: nn.Module, inputs: Any) -> None:
    layer.training = False
