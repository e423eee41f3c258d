"""Every way from a parameter to the outputs, cut at the first operation that has a fast rule."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from limpet.gradients.graph import RESHAPES, VIEWS, Graph, Node, operation, output_shape
from limpet.gradients.rules import site_at
from limpet.gradients.rules.base import Site
from limpet.support.precision import widen

_COPIES = {"ToCopy", "Clone", "Alias"}
# What may lie between a parameter and its site, as in weight norm, masks or a position table.
_STEPS = (
    VIEWS
    | _COPIES
    | {"Split", "SplitWithSizes", "Unbind", "Cat", "Stack", "Repeat", "Index", "Embedding"}
    | {"Add", "Sub", "Mul", "Div", "Neg", "Exp", "Sigmoid", "Tanh", "Softplus", "Mm", "Addmm"}
    | {"Pow", "Sqrt", "Abs", "Clamp", "ClampMin", "LinalgVectorNorm", "WeightNormInterface"}
)
_MOST_STEPS = 8

Step = tuple[Node, int]


class NoRule(Exception):
    """Why a parameter must take the general path."""


@dataclass(frozen=True)
class Use:
    """One way from a parameter, through steps that prepare it, into a site."""

    site: Site
    steps: tuple[Step, ...]
    shape: tuple[int, ...]
    """The parameter's."""

    @cached_property
    def _operations(self) -> list[str]:
        return [operation(node) for node, _ in self.steps if operation(node) not in _COPIES]

    @property
    def transposed(self) -> bool:
        return self._operations == ["T"]

    @property
    def plain(self) -> bool:
        """Whether the operand is the parameter itself, or its transpose."""
        return self.transposed or not self._operations

    @property
    def rearranged(self) -> bool:
        """Whether the operand is the parameter's values, each once, in another shape at most."""
        return self.transposed or RESHAPES.issuperset(self._operations)

    @property
    def outline(self) -> tuple[str, ...]:
        return (*self._operations, type(self.site).__name__)

    @property
    def gradient_size(self) -> int:
        return max(math.prod(self.shape), math.prod(self.site.operand_shape))

    def pull_back(self, gradients: Tensor) -> Tensor:
        """(examples, *operand_shape) as (examples, *shape), by the chain rule."""
        if self.transposed:
            return gradients.mT if len(self.shape) == 2 else gradients
        if self.rearranged:
            return gradients.reshape(len(gradients), *self.shape)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            pulled = torch.vmap(self._pull_back_one)(gradients)
        return widen(pulled).contiguous()  # callers write to it, so it must not be an expansion

    def _pull_back_one(self, gradient: Tensor) -> Tensor:
        consumer, consumer_slot = self.site.node, self.site.slot
        for node, slot in reversed(self.steps):
            output = consumer.next_functions[consumer_slot][1]
            arguments: list[Tensor | None] = [None] * len(node._input_metadata)
            arguments[output] = gradient.to(node._input_metadata[output].dtype)
            results = node(*arguments)
            gradient = results[slot] if isinstance(results, tuple) else results
            gradient = gradient.sum_to_size(output_shape(*node.next_functions[slot]))
            consumer, consumer_slot = node, slot
        return gradient


def find_uses(
    graph: Graph, parameter: Tensor, usable_site: Callable[[Node, int], Site | None]
) -> list[Use]:
    """All the uses of a parameter, so that its gradient is exactly their sum; or `NoRule`."""
    uses = []
    pending: list[tuple[Node, tuple[Step, ...]]] = [(graph.leaves[parameter], ())]
    while pending:
        source, steps = pending.pop()
        if source in graph.roots or len(steps) > _MOST_STEPS:
            raise _no_rule(steps)
        for node, slot in graph.consumers[source]:
            if (site := usable_site(node, slot)) is not None:
                uses.append(Use(site, steps, tuple(parameter.shape)))
            elif operation(node) in _STEPS:
                pending.append((node, (*steps, (node, slot))))
            else:
                raise _no_rule((*steps, (node, slot)))
    return uses


def _no_rule(steps: tuple[Step, ...]) -> NoRule:
    telling = [step for step in steps if operation(step[0]) not in VIEWS | _COPIES] or steps
    node, slot = telling[0]
    if site_at(node, slot) is None:
        return NoRule(f"no fast rule covers its use in {operation(node)}")
    return NoRule(f"the rows of its {operation(node)} do not each belong to one example")
