"""One backward pass that leaves `.grad` alone and does not underflow in float16."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from limpet.support.precision import widen


def send_backward(
    outputs: Tensor, vector: Tensor, targets: Sequence[Tensor | GradientEdge], *, rescale: bool
) -> list[Tensor | None]:
    """The gradient of `(vector * outputs).sum()` at each target: dense, and at least float32."""
    if rescale:
        largest = vector.abs().max().clamp_min(torch.finfo(vector.dtype).tiny)
        scale = largest.log2().ceil().exp2()
        vector = vector / scale
    gradients = torch.autograd.grad(
        outputs,
        targets,  # type: ignore[arg-type]
        vector.to(outputs.dtype),
        retain_graph=True,
        allow_unused=True,
    )
    wide: list[Tensor | None] = [None if g is None else widen(g.to_dense()) for g in gradients]
    return [None if g is None else g * scale for g in wide] if rescale else wide
