"""What every estimator provides."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from limpet.errors import BadTypeError, ExtensionError
from limpet.support.arguments import check_count
from limpet.task import Task
from limpet.terms.curvature import Curvature


class Estimator(ABC):
    """A way to estimate curvature. It holds no state, so penalties can share one.

    Example:
        >>> class Magnitude(limpet.Estimator):
        ...     def estimate(self, task):
        ...         sizes = {name: p.detach().abs() for name, p in task.parameters.items()}
        ...         return limpet.extend.Curvature.of_diagonals(sizes)
        ...     def describe(self):
        ...         return "each weight's absolute value"
        >>> model = torch.nn.Linear(4, 3)
        >>> found = limpet.importance(model, [torch.randn(8, 4)], estimator=Magnitude())
        >>> torch.equal(found["weight"], model.weight.abs())
        True
    """

    separable: ClassVar[bool] = False
    """Whether layers can be measured apart, so that a sharded model is gathered in parts."""

    @abstractmethod
    def estimate(self, task: Task) -> Curvature:
        """Measure one task. `Penalty` and `importance` call this."""

    @abstractmethod
    def describe(self) -> str:
        """How the curvature is computed, in sentences that suit a paper."""

    @property
    def reads_momentum(self) -> bool:
        """Whether it needs the optimizer's momentum, which frozen weights do not have."""
        return False

    def meaning(self) -> dict[str, Any]:
        """The settings that a saved penalty must share with the one that loads it."""
        return {}

    def _check_counts(self, *names: str) -> None:
        for name in names:
            if name != "max_examples" or getattr(self, name) is not None:
                object.__setattr__(self, name, check_count(name, getattr(self, name)))


def require_estimator(estimator: Any) -> None:
    if not isinstance(estimator, Estimator):
        raise BadTypeError(
            f"`estimator` must be an instance such as limpet.DiagonalFisher(), but got "
            f"{estimator!r}."
        )
    if not isinstance(meaning := estimator.meaning(), dict):
        raise ExtensionError(
            f"{type(estimator).__name__}.meaning() must return a dict of settings by name, but "
            f"returned {meaning!r}."
        )


def describe_examples(max_examples: int | None) -> str:
    if max_examples is None:
        return "all examples of the task"
    return f"up to {max_examples:,} examples drawn uniformly without replacement from the task"


def summarise(examples: int, task: Task) -> str:
    return f"{examples:,} examples, {task.likelihood}"


LABELS_OF_KIND = {
    "exact": "the expectation over labels computed exactly under the model's own predictions",
    "sample": "one label for each prediction sampled from the model's own predictions",
    "empirical": "the true labels (the empirical Fisher)",
}
