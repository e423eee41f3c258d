"""The diagonal of the Fisher information, in the five forms of van de Ven (2025)."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from limpet.estimators.base import LABELS_OF_KIND, Estimator, describe_examples, summarise
from limpet.gradients.diagonal_sums import DiagonalSums
from limpet.gradients.engine import accumulate
from limpet.gradients.groups import group_gradients
from limpet.support.arguments import check_choice
from limpet.task import Task
from limpet.terms.curvature import Curvature


@dataclass(frozen=True)
class DiagonalFisher(Estimator):
    """The diagonal Fisher information, which makes a `Penalty` elastic weight consolidation.

    With `g(x, y) = ∇ log p(y | x)`, squared element by element:

    - `"exact"`: mean over x of `Σ_y p(y | x) g(x, y)²`. C − 1 backward passes for C classes.
    - `"sample"`: mean over x of `g(x, c)²`, c drawn from `p(· | x)`. One pass, and no bias.
    - `"empirical"`: mean over (x, y) of `g(x, y)²`.
    - `"batched"`: mean over consecutive groups of examples of (the group's gradient)².

    Args:
        kind: One of the four above.
        max_examples: Use this many examples, drawn uniformly without replacement from all the data.
        batch_size: The size of the groups of `"batched"`, whatever the loader's batch size is.
        reduction: Whether a group's gradient is the `"mean"` or the `"sum"` of its examples'.

    Example:
        >>> model = torch.nn.Linear(4, 3)
        >>> penalty = limpet.Penalty(model, limpet.DiagonalFisher(max_examples=500), strength=100.0)

    Reference: Kirkpatrick et al., "Overcoming catastrophic forgetting in neural networks", 2017;
    van de Ven, "On the computation of the Fisher information in continual learning", 2025.
    """

    kind: str = "exact"
    _: KW_ONLY
    max_examples: int | None = None
    batch_size: int = 128
    reduction: str = "mean"

    separable = True

    def __post_init__(self) -> None:
        check_choice("kind", self.kind, [*LABELS_OF_KIND, "batched"])
        check_choice("reduction", self.reduction, ["mean", "sum"])
        self._check_counts("max_examples", "batch_size")

    def estimate(self, task: Task) -> Curvature:
        task = task.subset(self.max_examples)
        sums = DiagonalSums(task.parameters)
        if self.kind == "batched":
            return self._estimate_batched(task, sums)
        tally = accumulate(task, self.kind, sums)
        summary = summarise(tally.examples, task)
        return Curvature.of_diagonals(sums.means(task, tally.examples), summary, tally.treatments)

    def _estimate_batched(self, task: Task, sums: DiagonalSums) -> Curvature:
        examples = groups = 0
        for gradients, size in group_gradients(task, self.batch_size):
            examples, groups = examples + size, groups + 1
            for name, gradient in gradients.items():
                sums.add_gradient(name, gradient / size if self.reduction == "mean" else gradient)
        examples, groups = sum(task.processes.gather(examples)), sum(task.processes.gather(groups))
        means = sums.means(task, groups)
        treatments = dict.fromkeys(means, "each group's gradient, by autograd")
        return Curvature.of_diagonals(means, summarise(examples, task), treatments)

    def describe(self) -> str:
        examples = describe_examples(self.max_examples)
        if self.kind == "batched":
            return (
                f"Batched approximation of the diagonal Fisher information, on {examples}: the "
                "gradient of the log-likelihood of the true labels is taken as the "
                f"{self.reduction} over each consecutive group of {self.batch_size} examples, "
                "squared, and averaged over the groups. The model is in evaluation mode."
            )
        return (
            f"Diagonal Fisher information ({self.kind}), on {examples}: each example's gradient of "
            f"the log-likelihood is squared and then averaged, with {LABELS_OF_KIND[self.kind]}. "
            "The model is in evaluation mode."
        )

    def meaning(self) -> dict[str, Any]:
        if self.kind == "batched":
            return {"kind": self.kind, "batch_size": self.batch_size, "reduction": self.reduction}
        return {"kind": self.kind}
