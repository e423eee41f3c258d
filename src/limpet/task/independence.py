"""Checking that an example's outputs do not depend on the rest of its batch."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from limpet.data.batches import Batch, take
from limpet.likelihoods import Distribution

# Far above float32's rounding, though TensorFloat or a cast inside the model can exceed it.
_SUSPECT_GAP = 1e-4
_ADVICE = (
    "Look for batch statistics, or for a sequence layer that reads the first axis as time "
    "(batch_first=False)."
)


def check_independence(
    run: Callable[[Batch], Distribution], batch: Batch, together: Distribution, tolerance: float
) -> None:
    """An example must give the same outputs alone as it did in its batch.

    A relative gap above `tolerance` is an error. A smaller one is a warning if other neighbours
    cause it too, in a batch of the same size, where rounding stays as it was.
    """
    outputs = together.counted_outputs()

    def gap(part: Batch, place: int, expected: Tensor) -> float:
        actual = run(part).counted_outputs()[place].nan_to_num(0, 0, 0)
        if actual.shape != expected.shape:  # the model trims each batch's padding
            return 0.0
        return float((actual - expected).abs().max() / (1 + expected.abs().max()))

    for example in _telling_examples(together):
        expected = outputs[example].nan_to_num(0, 0, 0)
        alone = gap(take(batch, slice(example, example + 1)), 0, expected)
        if alone <= min(tolerance, _SUSPECT_GAP):
            continue
        # A model that draws noise differs from itself, which says nothing of coupling.
        noise = gap(batch, example, expected)
        if noise <= tolerance < alone:
            raise ValueError(
                "The model couples the examples of a batch: an example's outputs change when it "
                f"is run alone, so it has no gradient of its own. {_ADVICE}"
            )
        if noise > _SUSPECT_GAP / 100:
            continue
        copies = take(batch, torch.full((len(outputs),), example, device="cpu"))
        if gap(copies, example, expected) > _SUSPECT_GAP:
            warnings.warn(
                "The model probably couples the examples of a batch, and then its curvature is "
                f"wrong: an example's outputs change by {alone:.1e} of their size when it is run "
                f"alone. {_ADVICE} If it routes tokens at low precision, this may be rounding.",
                stacklevel=2,
            )
            return


def _telling_examples(distribution: Distribution) -> list[int]:
    """Coupling may run one way only, so one example with neighbours on both sides, or both ends."""
    counted = distribution.counted.any(1).nonzero().flatten().tolist()
    inner = [example for example in counted if 0 < example < len(distribution.outputs) - 1]
    return inner[-1:] or counted
