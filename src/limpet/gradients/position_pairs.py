"""A convolution's squared gradients on a small map, without forming any example's gradient.

    Σ_passes (Σ_p δ_p a_p)² = Σ_p Σ_q (Σ_passes δ_p δ_q) (a_p a_q)

for each entry of the weight, where p and q are the places at which it meets no padding. One matrix
product then serves all examples and passes. It pays where the passes outnumber half the places.
"""

import math

import torch
from torch import Tensor
from torch.nn.grad import conv2d_weight

from limpet.gradients.rules.convolution import Convolution

MOST_PLACES = 16
_LEAST_CHANNELS = 32  # with fewer, forming the pairs costs more than the product saves


def suits(site: Convolution, frames: int) -> bool:
    """Only on a CPU, where writing out each example's gradient is what takes the time."""
    places = frames * math.prod(site.output_shape[2:])
    is_wide = min(site.operand_shape[:2]) >= _LEAST_CHANNELS
    return site.is_tuned and places <= MOST_PLACES and is_wide and site.groups == 1


def squared_gradients(site: Convolution, inputs: Tensor, deltas: list[Tensor]) -> Tensor:
    """Summed over examples and passes, from (examples, frames, channels, ...) arguments."""
    channels = site.operand_shape[1]
    patches = site.input_vectors(inputs)[:, 0].unflatten(2, (-1, channels)).permute(2, 1, 0, 3)
    ones = torch.ones(1, *inputs.shape[1:], device="cpu")
    is_inside = site.input_vectors(ones)[0, 0, :, ::channels].T > 0  # (kernel, places)
    first, second = torch.triu_indices(*2 * [patches.shape[1]], device="cpu")
    passes = torch.stack([site.output_vectors(delta)[:, 0].transpose(0, 1) for delta in deltas])
    products = passes.new_zeros(len(first), *passes.shape[2:])
    for place, row in enumerate(products.split(list(range(passes.shape[1], 0, -1)))):
        for delta in passes:
            row.addcmul_(delta[place:], delta[place])
        row[1:] *= 2  # for the pair in the other order
    sums = []
    for vectors, inside in zip(patches, is_inside, strict=True):
        pairs = (inside[first] & inside[second]).nonzero().flatten()
        vectors = vectors.contiguous()
        right = vectors.index_select(0, first[pairs]).mul_(vectors.index_select(0, second[pairs]))
        sums.append(_product(products.index_select(0, pairs), right))
    # Rounding may leave a sum of squares just under zero.
    return torch.stack(sums, 1).clamp_min_(0).movedim(2, 1).unflatten(2, site.kernel)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Σ left rightᵀ over two axes, as a 1×1 convolution's gradient, which oneDNN computes."""
    left, right = (each[:, :, None].permute(0, 3, 1, 2) for each in (left, right))
    return conv2d_weight(right, (left.shape[1], right.shape[1], 1, 1), left).flatten(1)
