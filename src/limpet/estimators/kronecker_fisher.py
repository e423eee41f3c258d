"""The Kronecker-factored Fisher information."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from limpet.estimators.base import LABELS_OF_KIND, Estimator, describe_examples, summarise
from limpet.gradients.engine import accumulate
from limpet.gradients.kronecker_sums import KroneckerSums
from limpet.support.arguments import check_choice
from limpet.task import Task
from limpet.terms import Curvature, Diagonal

MERGE_IN_WORDS = (
    "After each task the terms are folded into one that has the partial traces of their sum."
)
_RANK_IN_WORDS = (
    "Each is kept as its {} leading eigenpairs after scaling to a unit diagonal (from a streaming "
    "sketch on wide sides), plus what they leave of its diagonal. "
)


@dataclass(frozen=True)
class KroneckerFisher(Estimator):
    """The Fisher of each linear or convolutional layer as `G ⊗ A`, for online Laplace.

    With the bias as one more input, N examples and P positions an example, `A = Σ a aᵀ / (N·P)`
    and `G = Σ δ δᵀ / N`. A change Δ of the layer costs `tr(Δᵀ G Δ A)`. Parameters that cannot be
    factored get the diagonal Fisher, and `Penalty.describe` says which.

    Args:
        kind: `"exact"`, `"sample"` or `"empirical"`, as in `DiagonalFisher`.
        max_examples: Use this many examples, drawn uniformly without replacement from all the data.
        merge: Fold the tasks' terms into one that approximates their sum, so that time and memory
            do not grow with the tasks. It needs `anchors="latest"`.
        rank: Keep each factor as this many columns plus a diagonal, `U Uᵀ + diag(r)`. Its diagonal
            stays exact, memory is linear in the layer's width, and no side is too wide. Under
            `adapters=`, no copy of the frozen base is kept. 32 suits language models.

    Example:
        >>> model = torch.nn.Linear(4, 3)
        >>> penalty = limpet.Penalty(model, limpet.KroneckerFisher(merge=True), strength=3.0)

    Reference: Ritter, Botev and Barber, "Online structured Laplace approximations for overcoming
    catastrophic forgetting", 2018.
    """

    kind: str = "exact"
    _: KW_ONLY
    max_examples: int | None = None
    merge: bool = False
    rank: int | None = None

    separable = True

    def __post_init__(self) -> None:
        check_choice("kind", self.kind, list(LABELS_OF_KIND))
        check_choice("merge", self.merge, [False, True])
        self._check_counts("max_examples")
        if self.rank is not None:
            self._check_counts("rank")

    def estimate(self, task: Task) -> Curvature:
        task = task.subset(self.max_examples)
        sums = KroneckerSums(task.parameters, self.rank)
        tally = accumulate(task, self.kind, sums)
        unfactored = task.processes.union(sums.unfactored)
        factors = "Kronecker factors" + ("" if self.rank is None else f" of rank {self.rank}")
        treatments = {
            name: f"diagonal Fisher, since {unfactored[name]}; {treatment}"
            if name in unfactored
            else f"{factors}; {treatment}"
            for name, treatment in tally.treatments.items()
        }
        diagonals = sums.diagonal.means(task, tally.examples)
        terms = [
            *(Diagonal.of(name, values) for name, values in diagonals.items()),
            *sums.factors(task, tally.examples, self.merge),
        ]
        return Curvature(terms, summarise(tally.examples, task), treatments)

    def describe(self) -> str:
        tasks = MERGE_IN_WORDS if self.merge else "One term is kept for each task."
        cut = "" if self.rank is None else _RANK_IN_WORDS.format(self.rank)
        return (
            f"Kronecker-factored Fisher information ({self.kind}), on "
            f"{describe_examples(self.max_examples)}, with {LABELS_OF_KIND[self.kind]}: for each "
            "linear or convolutional layer, the second moment of its inputs (the bias as one more "
            f"input) times that of the gradients at its outputs. {cut}Other parameters get the "
            f"diagonal Fisher. The model is in evaluation mode. {tasks}"
        )

    def meaning(self) -> dict[str, Any]:
        cut = {} if self.rank is None else {"rank": self.rank}
        return {"kind": self.kind, "merge": self.merge, **cut}
