"""Every path from a parameter to the outputs, cut at the first operation that has a fast rule."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from limpet.gradients.graph import RESHAPES, VIEWS, Graph, Node, operation, output_shape, signed
from limpet.gradients.rules import sites_at
from limpet.gradients.rules.base import Site
from limpet.gradients.rules.linear import Expert
from limpet.support.precision import widen

_COPIES = {"ToCopy", "Clone", "Alias"}
# What may lie between a parameter and its site, as in weight norm, masks or a position table.
_STEPS = (
    VIEWS
    | _COPIES
    | {"Split", "SplitWithSizes", "Unbind", "Cat", "Stack", "Repeat", "Index", "Embedding"}
    | {"Add", "Sub", "Mul", "Div", "Neg", "Exp", "Sigmoid", "Tanh", "Softplus", "Mm", "Addmm"}
    | {"Pow", "Sqrt", "Abs", "Clamp", "ClampMin", "LinalgVectorNorm", "WeightNormInterface"}
    | {"Where", "MaskedFill"}
)
_PRODUCTS = {"Mm", "Addmm"}
_MOST_STEPS = 8

Step = tuple[Node, int]


class NoRule(Exception):
    """Why a parameter must take the general path."""


@dataclass(frozen=True)
class Use:
    """One path from a parameter, through steps that prepare it, into a site."""

    site: Site
    steps: tuple[Step, ...]
    shape: tuple[int, ...]
    """The parameter's, or its part's."""
    part: int | None = None
    """An index on the parameter's first axis, if only that is used: one expert of a stack."""

    @cached_property
    def _operations(self) -> list[str]:
        return [operation(node) for node, _ in self.steps if operation(node) not in _COPIES]

    @property
    def transposed(self) -> bool:
        return self._operations == ["T"] or (self.part is not None and self._swaps_last_axes)

    @property
    def _swaps_last_axes(self) -> bool:
        if self._operations != ["Transpose"] or len(self.shape) != 2:
            return False
        (node,) = (node for node, _ in self.steps if operation(node) == "Transpose")
        axes = len(output_shape(node))
        return {signed(node._saved_dim0) % axes, signed(node._saved_dim1) % axes} == {
            axes - 2,
            axes - 1,
        }

    @property
    def plain(self) -> bool:
        """Whether the operand is the parameter itself, or its transpose."""
        return self.transposed or not self._operations

    @property
    def rearranged(self) -> bool:
        """Whether the operand is the parameter's values, each once, in another shape at most."""
        return self.transposed or RESHAPES.issuperset(self._operations)

    @property
    def signature(self) -> tuple[str, ...]:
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
    graph: Graph,
    parameter: Tensor,
    sites: Callable[[Node, int], list[Site] | None],
    usable: Callable[[Use], bool],
    *,
    through_products: bool = True,
) -> list[Use]:
    """All the uses of a parameter, so that its gradient is exactly their sum; or `NoRule`."""
    uses, shape = [], tuple(parameter.shape)
    pending: list[tuple[Node, tuple[Step, ...]]] = [(graph.leaves[parameter], ())]
    while pending:
        source, steps = pending.pop()
        if source in graph.roots or len(steps) > _MOST_STEPS:
            raise _no_rule(steps)
        for node, slot in graph.consumers[source]:
            found, name = sites(node, slot), operation(node)
            here = [_use(site, steps, shape) for site in found or ()]
            if found is not None and all(map(usable, here)):
                uses += here
            elif name in _STEPS and (through_products or name not in _PRODUCTS):
                pending.append((node, (*steps, (node, slot))))
            else:
                raise _no_rule((*steps, (node, slot)))
    return _in_parts(uses)


def _use(site: Site, steps: tuple[Step, ...], shape: tuple[int, ...]) -> Use:
    if not isinstance(site, Expert):
        return Use(site, steps, shape)
    use = Use(site, steps, shape[1:], site.number)
    if not use.plain:
        raise NoRule("it is transformed before its use in a grouped product")
    return use


def _in_parts(uses: list[Use]) -> list[Use]:
    """If each use is of one part, none needs a gradient as large as the parameter."""
    parts = [use if use.part is not None else _of_part(use) for use in uses]
    if None not in parts:
        return [use for use in parts if use is not None]
    if any(use.part is not None for use in uses):
        raise NoRule("it is used both in a grouped product and elsewhere")
    return uses


def _of_part(use: Use) -> Use | None:
    node = use.steps[0][0] if use.steps else None
    if node is None or operation(node) != "Select" or signed(node._saved_dim) % len(use.shape):
        return None
    return Use(use.site, use.steps[1:], use.shape[1:], signed(node._saved_index) % use.shape[0])


def by_part(uses: list[Use]) -> dict[int | None, list[Use]]:
    parts: dict[int | None, list[Use]] = {}
    for use in uses:
        parts.setdefault(use.part, []).append(use)
    return parts


def _no_rule(steps: tuple[Step, ...]) -> NoRule:
    relevant = [step for step in steps if operation(step[0]) not in VIEWS | _COPIES] or steps
    if not relevant:
        return NoRule("it is itself an output")
    node, slot = relevant[0]
    if sites_at(node, slot) is None:
        return NoRule(f"no fast rule covers its use in {operation(node)}")
    return NoRule(f"the rows of its {operation(node)} do not each belong to one example")
