"""The table of fast rules, by operation and operand.

Rules attach to the operations that really ran, not to module types, so a subclass, a hook or a
functional call cannot mislead them.
"""

from limpet.gradients.graph import Node, operation
from limpet.gradients.rules.base import Site
from limpet.gradients.rules.convolution import Convolution
from limpet.gradients.rules.elementwise import (
    Choice,
    Divisor,
    Gain,
    Shift,
    Slope,
    Subtrahend,
    Unmasked,
)
from limpet.gradients.rules.embedding import Embedding, Lookup
from limpet.gradients.rules.linear import Expert, Linear
from limpet.gradients.rules.normalisation import (
    BatchNormScale,
    ChannelBias,
    GroupNormScale,
    LayerNormBias,
    LayerNormScale,
    RMSNormScale,
)

RULES: dict[str, dict[int, type[Site]]] = {
    "Addmm": {0: Shift, 2: Linear},
    "Mm": {1: Linear},
    "GroupedMm": {1: Expert},
    "Convolution": {1: Convolution, 2: ChannelBias},
    "NativeBatchNorm": {1: BatchNormScale, 2: ChannelBias},
    "CudnnBatchNorm": {1: BatchNormScale, 2: ChannelBias},
    "MiopenBatchNorm": {1: BatchNormScale, 2: ChannelBias},
    "NativeGroupNorm": {1: GroupNormScale, 2: ChannelBias},
    "NativeLayerNorm": {1: LayerNormScale, 2: LayerNormBias},
    "FusedRmsNorm": {1: RMSNormScale},
    "Embedding": {0: Embedding},
    "Index": {0: Lookup},
    "Where": {0: Choice, 1: Choice},
    "MaskedFill": {0: Unmasked},
    "Add": {0: Shift, 1: Shift},
    "Sub": {0: Shift, 1: Subtrahend},
    "Expand": {0: Shift},
    "Repeat": {0: Shift},
    "Mul": {0: Gain, 1: Gain},
    "Div": {1: Divisor},
    "PreluKernel": {1: Slope},
}


def sites_at(node: Node, slot: int) -> list[Site] | None:
    """The sites at one operand of a node, or None if no rule covers it."""
    # Overloads, such as division with rounding, have other numbers and other formulas.
    if not type(node).__name__.endswith("Backward0"):
        return None
    rule = RULES.get(operation(node), {}).get(slot)
    return None if rule is None else rule.at(node, slot)
