"""Running a model's matrix products on few distinct shapes.

On a CPU, oneDNN compiles a kernel for each shape of a half-precision product, and keeps up to 1,024
of them at 0.7 MB each. Texts of many lengths would fill that cache.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from limpet.support.modes import every_module, wrapped_forwards

_MULTIPLE = 32
_LEAST_BLOCK = 256  # a product of this many rows runs at full speed


def few_shapes(model: nn.Module) -> AbstractContextManager[None]:
    """For its linear layers. What a checkpoint recomputes must run inside it too."""
    layers = [
        module
        for module in every_module(model)
        if type(module) is nn.Linear
        and (weight := module._parameters.get("weight")) is not None
        and weight.is_cpu
        and weight.itemsize == 2
    ]
    return wrapped_forwards(layers, _in_blocks)


@contextmanager
def flash_attention(allowed: bool) -> Iterator[None]:
    """On a CPU its backward pass compiles kernels for each length, and is slow on short texts."""
    before = torch.backends.cuda.flash_sdp_enabled()  # the CPU's kernel follows this flag too
    torch.backends.cuda.enable_flash_sdp(before and allowed)
    try:
        yield
    finally:
        torch.backends.cuda.enable_flash_sdp(before)


def _in_blocks(forward: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    """Blocks whose rows number a power of two, and a rest that is padded."""
    count = input.shape[:-1].numel()
    rest = count % _LEAST_BLOCK
    padding = -rest % min(_MULTIPLE, 1 << (rest - 1).bit_length())
    sizes = [size for bit in range(count.bit_length()) if (size := (count - rest) & 1 << bit)]
    if not padding and len(sizes) + bool(rest) <= 1:
        return forward(input)
    *blocks, last = input.reshape(count, -1).split([*sizes, rest])
    parts = [forward(block) for block in blocks]
    parts += [forward(F.pad(last, (0, 0, 0, padding)))[:rest]] if rest else []
    return (torch.cat(parts) if blocks else parts[0]).view(*input.shape[:-1], -1)
