"""The autograd graph of one forward pass, with edges from the parameters to the outputs."""

import math
from collections import defaultdict
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from limpet.errors import UnsupportedError

Node = Any
"""An autograd node. Its class, and so its saved attributes, depend on the operation."""
Shape = tuple[int, ...]

RESHAPES = {"View", "UnsafeView", "ReshapeAlias", "Unsqueeze", "Squeeze"}
VIEWS = RESHAPES | {"T", "Transpose", "Permute", "Slice", "Select", "Expand", "Alias"}


def operation(node: Node) -> str:
    """The operation of a built-in node, such as "Addmm"; the full name of any other."""
    return _operation(type(node))  # type: ignore[arg-type]


@lru_cache(maxsize=1024)
def _operation(kind: type) -> str:
    name = kind.__name__
    return name[:-9] if name[-9:-1] == "Backward" else name


def is_custom(node: Node) -> bool:
    """Whether the node is a function from outside PyTorch, whose backward may do anything."""
    return isinstance(node, BackwardCFunction) or type(node).__name__ == "CppFunction"


def output_shape(node: Node, output: int = 0) -> Shape:
    return tuple(node._input_metadata[output].shape)


def output_dtype(node: Node) -> torch.dtype:
    dtype: torch.dtype = node._input_metadata[0].dtype
    return dtype


def operand_shape(node: Node, slot: int) -> Shape:
    return output_shape(*node.next_functions[slot])


def signed(number: int) -> int:
    """Autograd gives a negative axis or index back as an unsigned 64-bit number."""
    return number - 2**64 if number >= 2**63 else number


class Graph:
    """Every node below some tensors."""

    def __init__(self, *outputs: Tensor) -> None:
        self.nodes: list[Node] = list(dict.fromkeys(o.grad_fn for o in outputs if o.grad_fn))
        self.roots = set(self.nodes)
        self.consumers: dict[Node, list[tuple[Node, int]]] = defaultdict(list)
        self.leaves: dict[Tensor, Node] = {}
        seen = set(self.nodes)
        for node in self.nodes:  # grows as it is read
            if operation(node) == "AccumulateGrad":
                self.leaves[node.variable] = node
            for slot, (source, _) in enumerate(node.next_functions):
                if source is not None:
                    if source not in seen:
                        seen.add(source)
                        self.nodes.append(source)
                    self.consumers[source].append((node, slot))

    @cached_property
    def kinds(self) -> set[type]:
        return set(map(type, self.nodes))

    @cached_property
    def custom(self) -> list[Node]:
        return list(filter(is_custom, self.nodes))

    @property
    def python_functions(self) -> set[type]:
        in_python: list[Node] = [n for n in self.custom if isinstance(n, BackwardCFunction)]
        return {node._forward_cls for node in in_python}

    @cached_property
    def has_float16(self) -> bool:
        return any(o.dtype == torch.float16 for node in self.nodes for o in node._input_metadata)

    def activations(self, skip: set[Node]) -> int:
        """About how many numbers the forward pass produced."""
        return sum(
            math.prod(output_shape(node))
            for node in self.nodes
            if node not in skip
            and operation(node) not in VIEWS
            and operation(node) != "AccumulateGrad"
        )

    def refuse_hidden_parameters(self) -> None:
        for node in self.custom:
            if "checkpoint" in type(node).__name__.lower():
                raise UnsupportedError(
                    f"{type(node).__name__} is an activation checkpoint that hides its parameters "
                    "from autograd. Use torch.utils.checkpoint, or turn it off while consolidating."
                )
