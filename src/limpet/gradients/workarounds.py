"""Hooks that work around kernels whose backward pass would corrupt the gradients."""

import torch
from torch import Tensor

from limpet.gradients.graph import Graph, Node, operation, output_shape

Gradients = tuple[Tensor | None, ...]


def add_workarounds(graph: Graph) -> None:
    for node in graph.custom:
        node.register_prehook(_copies)
    for node in graph.nodes:
        if operation(node) == "NativeBatchNorm" and _is_ambiguous(node):
            node.register_hook(_batch_norm_again)


def _copies(gradients: Gradients) -> Gradients:
    """Fused kernels write their result over the gradient that they are given."""
    return tuple(None if gradient is None else gradient.clone() for gradient in gradients)


def _is_ambiguous(node: Node) -> bool:
    shape = output_shape(node)
    return len(shape) > 3 and 1 in shape and node._input_metadata[0].device.type == "cpu"


def _batch_norm_again(results: Gradients, gradients: Gradients) -> Gradients | None:
    """PyTorch's CPU kernel can misread the memory format if an axis has length one. With three
    axes it cannot."""
    node: Node = torch._C._current_autograd_node()
    delta = gradients[0]
    if delta is None:
        return None
    flat = (
        t.flatten(2).clone(memory_format=torch.contiguous_format)
        for t in (delta, node._saved_input)
    )
    statistics = (
        node._saved_running_mean,
        node._saved_running_var,
        node._saved_result1,
        node._saved_result2,
    )
    wanted = [result is not None for result in results]
    again = torch.ops.aten.native_batch_norm_backward(
        *flat, node._saved_weight, *statistics, node._saved_training, node._saved_eps, wanted
    )
    return tuple(
        None if old is None else new.view(old.shape)
        for old, new in zip(results, again, strict=True)
    )
