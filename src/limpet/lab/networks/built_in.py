"""The networks of the benchmarks. Several heads are slices of one output layer."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from limpet.errors import BadValueError

# On fewer channels than a vector holds, the backward of a strided 1×1 convolution corrupts memory
# if they come last (github.com/uxlfoundation/oneDNN/issues/6035).
_WIDEST_VECTOR = 16


def mlp(inputs: int, hidden: Sequence[int], outputs: int) -> nn.Sequential:
    """A fully connected ReLU network on flat inputs."""
    widths = [inputs, *hidden]
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise(widths):
        layers += [nn.Linear(fan_in, fan_out), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(widths[-1], outputs))


def reduced_resnet18(
    channels: int = 3, widths: Sequence[int] = (20, 40, 80, 160), outputs: int = 10
) -> nn.Sequential:
    """ResNet-18 with narrow stages and no ReLU just before the pooling.

    Unless it is very narrow, its weights are channels-last, which every activation then inherits:
    CPUs convolve that layout much faster.
    """
    if not widths:
        raise BadValueError("A ResNet needs at least one stage: give its width in `hidden`.")
    layers: list[nn.Module] = [*_normalised_convolution(channels, widths[0], 3, 1)]
    for stage, (fan_in, width) in enumerate(pairwise([widths[0], *widths])):
        layers += [nn.ReLU(), _ResidualBlock(fan_in, width, stride=2 if stage else 1)]
        layers += [nn.ReLU(), _ResidualBlock(width, width, stride=1)]
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], outputs)]
    layout = torch.channels_last if min(widths) >= _WIDEST_VECTOR else torch.contiguous_format
    return nn.Sequential(*layers).to(memory_format=layout)  # type: ignore[call-overload]


class _ResidualBlock(nn.Module):
    def __init__(self, fan_in: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *_normalised_convolution(fan_in, width, 3, stride),
            nn.ReLU(),
            *_normalised_convolution(width, width, 3, 1),
        )
        keeps_shape = stride == 1 and fan_in == width
        self.shortcut = (
            nn.Identity() if keeps_shape else _normalised_convolution(fan_in, width, 1, stride)
        )

    def forward(self, inputs: Tensor) -> Tensor:
        return self.branch(inputs) + self.shortcut(inputs)


def _normalised_convolution(fan_in: int, width: int, kernel: int, stride: int) -> nn.Sequential:
    convolution = nn.Conv2d(fan_in, width, kernel, stride, padding=kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(width))


# Each takes the size of an example's first axis, the `hidden` setting and the number of outputs.
NETWORKS: dict[str, Callable[[int, Sequence[int], int], nn.Module]] = {
    "mlp": mlp,
    "resnet": reduced_resnet18,
}


def network_for(
    name: str, input_shape: Sequence[int], hidden: Sequence[int], outputs: int
) -> nn.Module:
    if name == "mlp" and len(input_shape) > 1:
        return nn.Sequential(nn.Flatten(), *mlp(math.prod(input_shape), hidden, outputs))
    return NETWORKS[name](input_shape[0], hidden, outputs)
