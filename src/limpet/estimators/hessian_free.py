"""Curvature from one Hessian-vector product."""

import math
import warnings
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

from limpet.errors import BadValueError
from limpet.estimators.base import Estimator, describe_examples, summarise
from limpet.estimators.momentum import read_momentum
from limpet.gradients.hessian import Hessian, Vector, in_full_precision
from limpet.gradients.runs import Runs
from limpet.support.arguments import check_choice, check_number
from limpet.support.precision import agreement_tolerance, wide_dtype
from limpet.task import Task
from limpet.terms.curvature import Curvature


@dataclass(frozen=True)
class HessianFree(Estimator):
    """`C = diag(|H v|)`, where H is the Hessian of the task's mean loss on the true labels.

    H is applied by double backward and never formed.

    Args:
        direction: `"momentum"` takes v from the `optimizer` given to `consolidate` (Adam, AdamW, or
            SGD with momentum). `"eigenvector"` finds the eigenvector of largest absolute
            eigenvalue by power iteration, which reads the data many times.
        max_examples: Use this many examples, drawn uniformly without replacement from all the data.
        normalize: Scale the momentum to unit length. `False` is the paper's form.
        tolerance: Power iteration has converged when `‖H v − λ v‖ ≤ tolerance · |λ|`.
        max_iterations: It stops with a warning after this many products.

    Example:
        >>> model = torch.nn.Linear(4, 3)
        >>> penalty = limpet.Penalty(model, limpet.HessianFree("eigenvector"), strength=1.0)

    Reference: "Overcoming catastrophic forgetting via Hessian-free curvature estimates", ICLR 2020
    submission, OpenReview H1ls_eSKPH.
    """

    direction: str = "momentum"
    _: KW_ONLY
    max_examples: int | None = None
    normalize: bool = True
    tolerance: float = 1e-4
    max_iterations: int = 300

    def __post_init__(self) -> None:
        check_choice("direction", self.direction, ["momentum", "eigenvector"])
        check_choice("normalize", self.normalize, [True, False])
        object.__setattr__(self, "tolerance", check_number("tolerance", self.tolerance, zero=False))
        self._check_counts("max_examples", "max_iterations")

    @property
    def reads_momentum(self) -> bool:
        return self.direction == "momentum"

    def estimate(self, task: Task) -> Curvature:
        if self.reads_momentum:
            momentum = read_momentum(task.optimizer, task.parameters)
            task.processes.require_same(
                {f"the momentum of {name!r}": values for name, values in momentum.items()},
                'Their optimizers must have seen the same gradients. Or use "eigenvector".',
            )
            vector = _unit(momentum) if self.normalize else momentum
            subset = task.subset(self.max_examples)
            with in_full_precision(subset) as wide_task, Runs(wide_task) as runs:
                product, examples, _ = Hessian(wide_task, runs).product(vector)
            summary = summarise(examples, task)
        else:
            with in_full_precision(task) as wide_task:
                product, summary = self._power_iteration(wide_task)
        diagonals = {name: product[name].abs_() for name in task.parameters if name in product}
        treatments = dict.fromkeys(diagonals, "|H v|, by double backward")
        return Curvature.of_diagonals(diagonals, summary, treatments)

    def _power_iteration(self, task: Task) -> tuple[Vector, str]:
        if task.one_shot and self.max_examples is None:
            raise BadValueError(
                "Power iteration reads the data many times, but `batches` can be read only once. "
                "Pass a list or a DataLoader, or set `max_examples` so that a subset is kept."
            )
        task = task.subset(self.max_examples)
        with Runs(task) as runs:
            return self._iterate(task, Hessian(task, runs))

    def _iterate(self, task: Task, hessian: Hessian) -> tuple[Vector, str]:
        dtypes = {parameter.dtype for parameter in task.parameters.values()}
        tolerance = max(self.tolerance, *(4 * torch.finfo(dtype).eps for dtype in dtypes))
        same_data = _SameData(task, hessian, max(map(agreement_tolerance, dtypes)) / 10)
        vector = _unit(_random_vector(task))
        for iteration in range(1, self.max_iterations + 1):
            product, examples = same_data.product(vector)
            size = _norm(product)
            if not 0 < size < math.inf:  # nothing to iterate on; `measure` reports NaN
                return product, f"{summarise(examples, task)}; the Hessian is zero"
            eigenvalue = math.fsum(float((product[n] * vector[n]).sum()) for n in product)
            residual = _norm({n: product[n] - eigenvalue * vector[n] for n in product}) / size
            # Rounding must not let one process stop while another goes on.
            eigenvalue, residual = task.processes.gather((eigenvalue, residual))[0]
            if residual <= tolerance:
                outcome = f"converged in {iteration} iterations to the eigenvalue {eigenvalue:.4g}"
                break
            vector = _unit(product)
        else:
            outcome = f"did not converge in {iteration} iterations (residual {residual:.2g})"
            warnings.warn(
                f"Power iteration {outcome}. Raise `max_iterations` or `tolerance`; two "
                "eigenvalues of nearly equal size make it slow.",
                stacklevel=2,
            )
        return product, f"{summarise(examples, task)}; power iteration {outcome}"

    def describe(self) -> str:
        if self.direction == "momentum":
            scale = "scaled to unit length" if self.normalize else "not normalised"
            vector = f"the optimizer's moving average of past gradients, {scale}"
        else:
            vector = (
                "the unit eigenvector of largest absolute eigenvalue, by power iteration to a "
                f"relative residual of {self.tolerance:g} or for {self.max_iterations} iterations"
            )
        return (
            "Hessian-free curvature: the absolute value of H v as a diagonal, where H is the "
            "Hessian of the mean loss at the true labels, applied exactly by double backward on "
            f"{describe_examples(self.max_examples)}, and v is {vector}. The model is in "
            "evaluation mode."
        )

    def meaning(self) -> dict[str, Any]:
        if self.direction == "momentum":
            return {"direction": self.direction, "normalize": self.normalize}
        return {"direction": self.direction}


class _SameData:
    """Hessian products that replay the loader's randomness, and raise if the data differs."""

    def __init__(self, task: Task, hessian: Hessian, tolerance: float) -> None:
        self._hessian = hessian
        self._tolerance = tolerance
        generators = [torch.default_generator, *task.loader_generators]
        self._states = [(generator, generator.get_state()) for generator in generators]
        self._first: tuple[int, float] | None = None

    def product(self, vector: Vector) -> tuple[Vector, int]:
        for generator, state in self._states:
            generator.set_state(state)
        product, examples, loss = self._hessian.product(vector)
        first_examples, first_loss = self._first = self._first or (examples, loss)
        if examples != first_examples or abs(loss - first_loss) > self._tolerance * abs(loss):
            raise BadValueError(
                "`batches` gave different examples on a second pass, and power iteration needs "
                "the same ones every time. Set `max_examples` so that a fixed subset is kept."
            )
        return product, examples


def _random_vector(task: Task) -> Vector:
    """The first process's draw, in every process."""
    draws = {
        name: torch.randn(p.shape, generator=task.generator, device="cpu").to(
            p.device, wide_dtype(p)
        )
        for name, p in task.parameters.items()
    }
    return task.total(
        draws if task.processes.rank == 0 else {n: v.zero_() for n, v in draws.items()}
    )


def _norm(vector: Vector) -> float:
    """Scaled first, since the momentum of a converged model can underflow when squared."""
    norms = []
    for values in filter(torch.numel, vector.values()):
        largest = float(values.abs().max())
        norms.append(largest and largest * math.sqrt(float((values / largest).square_().sum())))
    return math.hypot(*norms)


def _unit(vector: Vector) -> Vector:
    norm = _norm(vector)
    return {name: values / norm for name, values in vector.items()}
