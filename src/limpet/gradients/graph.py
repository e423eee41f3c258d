"""The autograd graph of one forward pass, readable from the parameters upward."""

import math
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

Node = Any
"""An autograd node. Its class, and so its saved attributes, depend on the operation."""

RESHAPES = {"View", "UnsafeView", "ReshapeAlias", "Unsqueeze", "Squeeze"}
VIEWS = RESHAPES | {"T", "Transpose", "Permute", "Slice", "Select", "Expand", "Alias"}

# Operations that can move rows to places that the data decides.
_ROUTING = ("Index", "Gather", "Scatter", "Sort", "Topk", "MaskedSelect", "Take", "Put", "Pack")
_MOST_INDICES_COMPARED = 1024
# For each product, the slot of its left operand.
_PRODUCTS = {"Mm": 0, "Bmm": 0, "Addmm": 1, "Baddbmm": 1}


def operation(node: Node) -> str:
    """The operation of a built-in node, such as "Addmm"; the whole name of any other."""
    name = type(node).__name__
    return name[:-9] if name[-9:-1] == "Backward" else name


def is_custom(node: Node) -> bool:
    """Whether the node is a torch.autograd.Function, whose backward may do anything."""
    return hasattr(node, "_forward_cls")


def output_shape(node: Node, output: int = 0) -> tuple[int, ...]:
    return tuple(node._input_metadata[output].shape)


def operand_shape(node: Node, slot: int) -> tuple[int, ...]:
    return output_shape(*node.next_functions[slot])


def _mixed_length(node: Node, name: str) -> int:
    """The length of the axis that an operation sums over or picks from.

    If it grows with the batch, as in the one-hot dispatch of a mixture of experts, the data can
    move rows between examples. Graphs of two batch sizes then never count as the same.
    """
    if name == "Embedding":
        return operand_shape(node, 0)[0]
    if name not in _PRODUCTS:
        return math.prod(operand_shape(node, 0)) // max(1, math.prod(output_shape(node)))
    left = _PRODUCTS[name]
    for slot, axis in ((left, -1), (left + 1, -2)):
        if node.next_functions[slot][0] is not None:
            return operand_shape(node, slot)[axis]
    return 0


class Graph:
    """Every node below some tensors, in an order that depends only on the graph's structure."""

    def __init__(self, *outputs: Tensor) -> None:
        self.nodes: list[Node] = list(dict.fromkeys(o.grad_fn for o in outputs if o.grad_fn))
        self.roots = set(self.nodes)
        self.position = {node: index for index, node in enumerate(self.nodes)}
        self.consumers: dict[Node, list[tuple[Node, int]]] = defaultdict(list)
        self.leaves: dict[Tensor, Node] = {}
        self._wiring: list[Any] = []
        for node in self.nodes:  # grows as it is read
            self._wiring.append(type(node))
            if operation(node) == "AccumulateGrad":
                self.leaves[node.variable] = node
            for slot, (source, _) in enumerate(node.next_functions):
                if source is not None:
                    if source not in self.position:
                        self.position[source] = len(self.nodes)
                        self.nodes.append(source)
                    self.consumers[source].append((node, slot))
                    self._wiring.append((slot, self.position[source]))

    def structure(self) -> Hashable | None:
        """Equal for two graphs that move rows in the same way; None if the data may decide that."""
        indices: list[str | int] = []
        for node in self.nodes:
            name = operation(node)
            if name in ("Index", "IndexSelect"):  # often a fixed choice, such as a task's classes
                saved = node._saved_indices if name == "Index" else [node._saved_index]
                if any(i is not None and i.numel() > _MOST_INDICES_COMPARED for i in saved):
                    return None
                indices.append(repr([None if i is None else i.tolist() for i in saved]))
            elif is_custom(node) or name == "CopySlices" or any(word in name for word in _ROUTING):
                return None
            elif name in _PRODUCTS or name in ("Sum", "Mean", "Embedding"):
                indices.append(_mixed_length(node, name))
        return (*self._wiring, *indices)

    def activations(self, skip: set[Node]) -> int:
        """About how many numbers the forward pass produced."""
        return sum(
            math.prod(output_shape(node))
            for node in self.nodes
            if node not in skip
            and operation(node) not in VIEWS
            and operation(node) != "AccumulateGrad"
        )

    def has_float16(self) -> bool:
        return any(o.dtype == torch.float16 for node in self.nodes for o in node._input_metadata)

    def refuse_hidden_parameters(self) -> None:
        for node in self.nodes:
            if is_custom(node) and "checkpoint" in type(node).__name__.lower():
                raise ValueError(
                    f"{type(node).__name__} is an activation checkpoint that hides its parameters "
                    "from autograd. Use torch.utils.checkpoint, or turn it off while consolidating."
                )
