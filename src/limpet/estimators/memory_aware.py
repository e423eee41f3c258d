"""Memory Aware Synapses."""

from dataclasses import dataclass, replace

from limpet.data.predictions import Prediction
from limpet.estimators.base import Estimator, describe_examples
from limpet.gradients.diagonal_sums import DiagonalSums
from limpet.gradients.engine import accumulate
from limpet.likelihoods import Categorical, Distribution, Gaussian, Likelihood
from limpet.task import Task
from limpet.terms.curvature import Curvature


@dataclass(frozen=True, kw_only=True)
class MemoryAware(Estimator):
    """How much each weight moves the outputs: mean over x of `|∇ ‖f(x)‖²|`.

    The absolute value is taken for each example, not for each batch. It needs no labels; if there
    are any, they are checked, and say which outputs are ignored.

    Example:
        >>> penalty = limpet.Penalty(torch.nn.Linear(4, 3), limpet.MemoryAware(), strength=1.0)

    Reference: Aljundi et al., "Memory Aware Synapses: learning what (not) to forget", 2018.
    """

    max_examples: int | None = None

    separable = True

    def __post_init__(self) -> None:
        self._check_counts("max_examples")

    def estimate(self, task: Task) -> Curvature:
        task = replace(task.subset(self.max_examples), likelihood=_AnyOutputs(task.likelihood))
        sums = DiagonalSums(task.parameters, power=1)
        tally = accumulate(task, "squared-norm", sums)
        summary = f"{tally.examples:,} examples"
        return Curvature.of_diagonals(sums.means(task, tally.examples), summary, tally.treatments)

    def describe(self) -> str:
        return (
            f"Memory Aware Synapses, on {describe_examples(self.max_examples)}: the absolute value "
            "of each example's gradient of the squared L2 norm of the outputs, averaged. The model "
            "is in evaluation mode."
        )


@dataclass(frozen=True)
class _AnyOutputs(Likelihood):
    """Takes outputs that are not class logits too, since their meaning does not matter here."""

    declared: Likelihood

    def bind(self, prediction: Prediction) -> Distribution:
        targets = prediction.targets
        has_classes = (
            targets is not None
            and not targets.is_floating_point()
            and targets.numel() < prediction.outputs.numel()
        )
        if has_classes or self.declared != Categorical():
            return self.declared.bind(replace(prediction, are_probabilities=False))
        return Gaussian().bind(replace(prediction, targets=None))
