"""The same curvature for every weight."""

from dataclasses import dataclass

import torch

from limpet.estimators.base import Estimator
from limpet.support.precision import wide_dtype
from limpet.task import Task
from limpet.terms.curvature import Curvature


@dataclass(frozen=True)
class Identity(Estimator):
    """A plain L2 pull towards the old weights: `C = I` for each task. It reads no data.

    Example:
        >>> penalty = limpet.Penalty(torch.nn.Linear(4, 3), limpet.Identity(), strength=0.1)
        >>> penalty.consolidate([])

    Reference: the baseline of Kirkpatrick et al., "Overcoming catastrophic forgetting in neural
    networks", 2017.
    """

    separable = True

    def estimate(self, task: Task) -> Curvature:
        ones = {
            name: torch.ones(parameter.shape, dtype=wide_dtype(parameter), device=parameter.device)
            for name, parameter in task.parameters.items()
        }
        return Curvature.of_diagonals(
            ones, "no data read", dict.fromkeys(ones, "one for every weight")
        )

    def describe(self) -> str:
        return "Identity curvature: a plain L2 pull that holds every weight equally, without data."
