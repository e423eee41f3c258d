"""One Kronecker product near the sum of two."""

from torch import Tensor


def merge(outputs: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Factors stacked as (terms, groups, side, side), merged into stacks of one term."""
    output_traces, input_traces = _trace(outputs), _trace(inputs)
    merged_inputs = (output_traces * inputs).sum(0, keepdim=True)
    merged_outputs = (input_traces * outputs).sum(0, keepdim=True)
    total = _trace(merged_inputs)
    return merged_outputs, (merged_inputs / total).where(total > 0, 0)


def _trace(factors: Tensor) -> Tensor:
    return factors.diagonal(0, -2, -1).sum(-1)[..., None, None]
