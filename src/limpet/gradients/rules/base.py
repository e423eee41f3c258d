"""What a fast rule provides."""

import math
from abc import ABC, abstractmethod
from functools import cached_property

from torch import Tensor

from limpet.gradients.graph import Node, operand_shape, output_shape
from limpet.support.precision import widen


class Site(ABC):
    """One operand of one operation in the graph, with the formula for its gradient.

    The operation's output is a stack of *rows*, and the operand's gradient is a sum of one term for
    each row. If every row belongs to one example, summing an example's rows gives its gradient.
    δ (`delta`) is the gradient at the operation's output.
    """

    name: str
    passes_at_once = 1
    """How many backward passes are worth buffering, to share the work of `prepare`."""
    stacks_passes = False
    """`gradients` also takes several passes' δ, concatenated as channels, and gives each one's."""
    row_axes: tuple[int, ...] = (0,)
    """The axes of the output that number its rows."""
    span: slice | None = None
    """The rows that are this site's, if not all."""

    def __init__(self, node: Node, slot: int) -> None:
        self.node = node
        self.slot = slot
        self.output_shape = output_shape(node)
        self.operand_shape = operand_shape(node, slot)
        self._saved_under_hooks = False

    @classmethod
    def at(cls, node: Node, slot: int) -> list["Site"] | None:
        """The sites of one operand, nearly always one; None if the formula does not cover it."""
        site = cls(node, slot)
        return [site] if site.applies else None

    @property
    def applies(self) -> bool:
        """False for options of the operation that the formula does not cover."""
        return True

    @property
    def row_count(self) -> int:
        return math.prod(self.output_shape[axis] for axis in self.row_axes)

    def rows(self, delta: Tensor) -> Tensor:
        """δ with the rows on its first axis."""
        return delta

    @cached_property
    def inputs(self) -> Tensor | None:
        """What the formula needs from the forward pass, with the rows on its first axis."""
        return None

    def prepare(self, inputs: Tensor) -> Tensor:
        """Work on the inputs of a few examples that all the backward passes share."""
        return inputs

    @property
    def prepared_size(self) -> int:
        """How many numbers `prepare` allocates for each row."""
        return 0

    @abstractmethod
    def gradients(self, prepared: Tensor | None, delta: Tensor) -> Tensor:
        """A new tensor (examples, *operand_shape), from (examples, positions, ...) arguments."""

    def release(self, *, needed_again: bool) -> None:
        """Free `inputs`. What a checkpoint has recomputed is freed even if it is needed again."""
        if self._saved_under_hooks or not needed_again:
            vars(self).pop("inputs", None)

    def _saved(self, name: str, rows: slice | None = None) -> Tensor:
        raw = getattr(self.node, f"_raw_saved_{name}")
        self._saved_under_hooks = getattr(raw, "unpack_hook", "unknown in torch 2.9") is not None
        saved = getattr(self.node, f"_saved_{name}").detach()
        return widen(saved if rows is None else saved[rows])


class Product(Site):
    """A site that multiplies a matrix of weights by vectors, and so has Kronecker factors."""

    groups = 1

    @abstractmethod
    def input_vectors(self, inputs: Tensor) -> Tensor:
        """(examples, groups, vectors, inputs), from inputs arranged by example."""

    @abstractmethod
    def output_vectors(self, delta: Tensor) -> Tensor:
        """(examples, groups, vectors, outputs), from δ arranged by example."""

    def input_order(self) -> Tensor | None:
        """For each of the weight's columns, its place in an input vector, if they differ."""
        return None
