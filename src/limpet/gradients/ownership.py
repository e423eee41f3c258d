"""Proving, from the operations of one graph, which example each element's gradient comes from.

The outputs' first axis holds the examples. That is carried down through every operation whose
backward is known to keep examples apart. Below any other, nothing is claimed, and `probe` decides.
Each graph is analysed afresh, so a proof applies only to its own batch.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from limpet.gradients.graph import RESHAPES, Graph, Node, Shape, operation, signed
from limpet.gradients.layouts import NO_EXAMPLE, Layout, Regular, layout_of
from limpet.gradients.rules.base import Site
from limpet.gradients.rules.linear import groups_rows


class _Owners(NamedTuple):
    """Element i of the flattened tensor belongs to `ids[i // stride % period]`."""

    stride: int
    period: int
    ids: Tensor | None = None
    """None means 0, 1, 2, ..."""


class _Along(NamedTuple):
    """The same along one axis: index i belongs to `ids[i // inner % period]`."""

    axis: int
    inner: int
    period: int
    ids: Tensor | None

    def each(self, length: int) -> Tensor:
        places = torch.arange(length, device="cpu") // self.inner % self.period
        return places if self.ids is None else self.ids[places]


def _along(owners: _Owners, shape: Shape) -> _Along | None:
    span = math.prod(shape)
    for axis, size in enumerate(shape):
        after = span // size
        if owners.stride % after == 0 and span % (owners.stride * owners.period) == 0:
            return _Along(axis, owners.stride // after, owners.period, owners.ids)
        span = after
    return None


class _Edge(NamedTuple):
    """One operand of a node, seen from an output whose examples lie along `axis`."""

    node: Node
    slot: int
    axis: int
    output: Shape
    operand: Shape

    def saved_axes(self, name: str, ndim: int) -> list[int]:
        saved = getattr(self.node, f"_saved_{name}", None)
        axes = [saved] if isinstance(saved, int) else saved
        return [signed(axis) % ndim for axis in axes] if axes else list(range(ndim))


_Result = int | tuple[int, Tensor] | None
"""The operand's axis that holds the examples; with their numbers, if they have moved along it."""
_Rule = Callable[[_Edge, _Along], _Result]


def _broadcast(edge: _Edge, _: _Along) -> _Result:
    axis = edge.axis + len(edge.operand) - len(edge.output)
    return axis if axis >= 0 else None


def _other_axis(edge: _Edge, _: _Along) -> _Result:
    """For operations along some axes, which keep or remove those and leave the others alone."""
    name = "dims" if hasattr(edge.node, "_saved_dims") else "dim"
    used = edge.saved_axes(name, len(edge.operand))
    if len(edge.output) == len(edge.operand):
        return None if edge.axis in used else edge.axis
    others = [axis for axis in range(len(edge.operand)) if axis not in used]
    return others[edge.axis] if len(others) == len(edge.output) else None


def _stack(edge: _Edge, _: _Along) -> _Result:
    (new,) = edge.saved_axes("dim", len(edge.output))
    return None if edge.axis == new else edge.axis - (edge.axis > new)


def _permute(edge: _Edge, _: _Along) -> _Result:
    return edge.saved_axes("dims", len(edge.output))[edge.axis]


def _transpose(edge: _Edge, _: _Along) -> _Result:
    (first,), (second,) = (edge.saved_axes(name, len(edge.output)) for name in ("dim0", "dim1"))
    return {first: second, second: first}.get(edge.axis, edge.axis)


def _product(left: int) -> _Rule:
    def rule(edge: _Edge, along: _Along) -> _Result:
        if edge.slot < left:
            return _broadcast(edge, along)
        summed = len(edge.output) - (1 if edge.slot == left else 2)
        return None if edge.axis == summed else edge.axis

    return rule


def _first_axis(*slots: int) -> _Rule:
    """For operations on (examples, ...) that may mix everything else."""

    def rule(edge: _Edge, _: _Along) -> _Result:
        is_batched = len(edge.operand) == len(edge.output)
        return 0 if edge.axis == 0 and edge.slot in slots and is_batched else None

    return rule


def _spatial(axes: int) -> _Rule:
    return lambda edge, _: edge.axis if edge.axis < len(edge.output) - axes else None


def _layer_norm(edge: _Edge, along: _Along) -> _Result:
    normalised = len(edge.node._saved_normalized_shape)
    return None if edge.slot else _spatial(normalised)(edge, along)


def _batch_norm(edge: _Edge, _: _Along) -> _Result:
    return None if edge.slot or edge.node._saved_training else edge.axis


def _pad(edge: _Edge, _: _Along) -> _Result:
    start = 2 * (len(edge.output) - 1 - edge.axis)
    return None if any(edge.node._saved_pad[start : start + 2]) else edge.axis


def _unfold(edge: _Edge, _: _Along) -> _Result:
    (unfolded,) = edge.saved_axes("dimension", len(edge.operand))
    return None if edge.axis in (unfolded, len(edge.operand)) else edge.axis


def _relabelled(edge: _Edge, _: _Along) -> _Result:
    """Global pooling marks its mean, which is contiguous, as channels-last. No element moves."""
    node, shape = edge.node, edge.output
    steps = [(size, math.prod(shape[axis + 1 :])) for axis, size in enumerate(shape)]
    is_contiguous = all(
        size == 1 or step == stride
        for (size, step), stride in zip(steps, node._saved_stride, strict=True)
    )
    is_whole_mean = operation(node.next_functions[0][0]) == "Mean" and shape == edge.operand
    return edge.axis if is_whole_mean and is_contiguous else None


def _grouped_product(edge: _Edge, _: _Along) -> _Result:
    return 0 if groups_rows(edge.node) and edge.slot == edge.axis == 0 else None


def _scattered(ids: Tensor, index: Tensor, length: int) -> Tensor | None:
    """The owner of each row of a source, from those of the rows that were picked from it."""
    ids, index = ids.flatten(), index.flatten().cpu().long() % length
    ids, index = ids[ids != NO_EXAMPLE], index[ids != NO_EXAMPLE]
    owners = ids.new_full((length,), NO_EXAMPLE).scatter_(0, index, ids)
    return owners if torch.equal(owners[index], ids) else None


def _indices(node: Node) -> tuple[int, list[Tensor]] | None:
    """The first indexed axis, and an index for it and each later one, unless some are skipped."""
    saved = node._saved_indices
    places = [place for place, index in enumerate(saved) if index is not None]
    if not places or places[-1] - places[0] >= len(places):
        return None
    indices: list[Tensor] = []
    for index in saved[places[0] : places[-1] + 1]:
        is_mask = index.dtype in (torch.bool, torch.uint8)
        if is_mask and not index.ndim:
            return None
        indices += index.nonzero(as_tuple=True) if is_mask else [index]
    return places[0], list(torch.broadcast_tensors(*(index.cpu() for index in indices)))


def _index(edge: _Edge, along: _Along) -> _Result:
    if (found := _indices(edge.node)) is None:
        return None
    first, indices = found
    shape = indices[0].shape
    if not first <= edge.axis < first + len(shape):
        return edge.axis if edge.axis < first else edge.axis - len(shape) + len(indices)
    later = first + len(shape) - edge.axis - 1
    ids = along.each(edge.output[edge.axis]).view(-1, *[1] * later).expand(shape)
    owners = _scattered(ids, indices[0], edge.operand[first])
    return None if owners is None else (first, owners)


def _index_select(edge: _Edge, along: _Along) -> _Result:
    if edge.saved_axes("dim", len(edge.output)) != [edge.axis]:
        return edge.axis
    ids = along.each(edge.output[edge.axis])
    owners = _scattered(ids, edge.node._saved_index, edge.operand[edge.axis])
    return None if owners is None else (edge.axis, owners)


def _index_add(edge: _Edge, along: _Along) -> _Result:
    if edge.slot == 0 or edge.saved_axes("dim", len(edge.output)) != [edge.axis]:
        return edge.axis
    return edge.axis, along.each(edge.output[edge.axis])[edge.node._saved_index.flatten().cpu()]


def _index_put(edge: _Edge, along: _Along) -> _Result:
    if edge.slot == 0:
        return edge.axis
    if (found := _indices(edge.node)) is None:
        return None
    first, indices = found
    is_one_a_row = indices[0].ndim == 1 and len(edge.operand) == len(edge.output) - len(indices) + 1
    if edge.axis != first or not is_one_a_row:
        return None
    return first, along.each(edge.output[first])[indices[0]]


_ELEMENTWISE = """Abs Add Addcdiv Addcmul Alias Atan Atan2 Celu Clamp ClampMax ClampMin Clone Cos
Div Elu Erf Exp Expand Expm1 Gelu Hardsigmoid Hardswish Hardtanh HuberLoss LeakyRelu Lerp Log Log1P
LogSigmoid MaskedFill Maximum Minimum Mish MseLoss Mul NanToNum NativeDropout Neg Pow PreluKernel
Reciprocal Relu Rsqrt Rsub Sigmoid Silu Sin SmoothL1Loss Softplus Sqrt Sub Tanh Threshold ToCopy
Tril Triu Where""".split()  # noqa: SIM905
_ALONG_AXES = """Amax Amin Cat Cumprod Cumsum Flip Gather Glu LinalgVectorNorm LogSoftmax Logsumexp
Max Mean Min Prod Roll SafeSoftmax Scatter ScatterAdd Select Softmax Sort Split SplitWithSizes Std
Sum Topk Unbind UnsafeSplit Var VarMean""".split()  # noqa: SIM905
_SPATIAL = """AdaptiveAvgPool{}D AdaptiveMaxPool{}D AvgPool{}D MaxPool{}D MaxPool{}DWithIndices
ReflectionPad{}D ReplicationPad{}D UpsampleBicubic{}D UpsampleBilinear{}D UpsampleLinear{}D
UpsampleNearest{}D UpsampleTrilinear{}D""".split()  # noqa: SIM905
_ATTENTION = ["FlashAttentionForCpu", "FlashAttention", "EfficientAttention", "CudnnAttention"]


def _slice(edge: _Edge, along: _Along) -> _Result:
    return edge.axis if edge.output == edge.operand else _other_axis(edge, along)


_RULES: dict[str, _Rule] = {
    **dict.fromkeys(_ELEMENTWISE, _broadcast),
    **dict.fromkeys(_ALONG_AXES, _other_axis),
    **{name.format(axes): _spatial(axes) for name in _SPATIAL for axes in (1, 2, 3)},
    **{f"ScaledDotProduct{name}": _first_axis(0, 1, 2, 3) for name in _ATTENTION},
    **{f"{maker}BatchNorm": _batch_norm for maker in ("Native", "Cudnn", "Miopen")},
    **dict.fromkeys(["ThnnFusedLstmCell", "ThnnFusedGruCell"], _first_axis(0, 1, 2)),
    **dict.fromkeys(["Convolution", "NativeGroupNorm", "PixelShuffle"], _first_axis(0)),
    **dict.fromkeys(["NativeLayerNorm", "FusedRmsNorm"], _layer_norm),
    **dict.fromkeys(["Mm", "Bmm"], _product(left=0)),
    **dict.fromkeys(["Addmm", "Baddbmm"], _product(left=1)),
    **dict.fromkeys(["IndexAdd", "IndexCopy"], _index_add),
    **dict.fromkeys(["IndexPut", "IndexPutImpl"], _index_put),
    "AsStrided": _relabelled,
    "Index": _index,
    "IndexSelect": _index_select,
    "GroupedMm": _grouped_product,
    "Repeat": _broadcast,
    "Slice": _slice,
    "Stack": _stack,
    "Permute": _permute,
    "Transpose": _transpose,
    "T": lambda edge, _: len(edge.output) - 1 - edge.axis,
    "ConstantPadNd": _pad,
    "Unfold": _unfold,
}
_SAME_PLACES = RESHAPES | set(_ELEMENTWISE)
"""Where operand and output have as many elements, each keeps its place."""


class Ownership:
    """What the operations of a graph prove, for outputs of two examples or more."""

    def __init__(self, graph: Graph, outputs: Tensor) -> None:
        self._examples = len(outputs)
        self._shapes = {
            node: [() if o.is_nested_tensor else tuple(o.shape) for o in node._input_metadata]
            for node in graph.nodes
        }
        # By output of each node. Absent where no gradient arrives, and None where none is proved.
        self._owners: dict[Node, dict[int, _Owners | None]] = {node: {} for node in graph.nodes}
        if outputs.grad_fn is None or not outputs.numel():
            return
        top = _Owners(outputs.numel() // len(outputs), len(outputs))
        self._owners[outputs.grad_fn][outputs.output_nr] = top
        waiting = {node: len(consumers) for node, consumers in graph.consumers.items()}
        ready = [outputs.grad_fn]
        for node in ready:  # grows as it is read
            for slot, (source, output) in enumerate(node.next_functions):
                if source is not None:
                    self._carry(node, slot, source, output)
                    waiting[source] -= 1
                    if not waiting[source]:
                        ready.append(source)

    def knows(self, site: Site) -> bool:
        owners = self._owners[site.node].get(0)
        return owners is not None and _along(owners, site.output_shape) is not None

    def layout(self, site: Site) -> Layout | None:
        """Of a site that it `knows`. None if the examples lie within its rows, not among them."""
        owners, shape = self._owners[site.node][0], site.output_shape
        along = _along(owners, shape) if owners is not None else None
        if along is None or along.axis not in site.row_axes:
            return None
        before = math.prod(shape[axis] for axis in site.row_axes if axis < along.axis)
        after = math.prod(shape[axis] for axis in site.row_axes if axis > along.axis)
        if along.ids is None and site.span is None:
            inner = along.inner * after
            return Regular(site.row_count // (inner * along.period), along.period, inner)
        ids = along.each(shape[along.axis]).repeat_interleave(after).repeat(before)
        return layout_of(ids if site.span is None else ids[site.span], self._examples)

    def _carry(self, node: Node, slot: int, source: Node, output: int) -> None:
        operand, known = self._shapes[source][output], self._owners[source]
        if 0 in operand or not source.next_functions:
            return
        for number, owners in self._owners[node].items():
            if owners is not None:
                owners = self._through(node, slot, owners, self._shapes[node][number], operand)
            before = known.setdefault(output, owners)
            if before is not owners:
                known[output] = self._combined(before, owners, operand)

    def _through(
        self, node: Node, slot: int, owners: _Owners, output: Shape, operand: Shape
    ) -> _Owners | None:
        name = operation(node)
        if name in _SAME_PLACES and math.prod(output) == math.prod(operand):
            return owners
        if name not in _RULES or (along := _along(owners, output)) is None:
            return None
        result = _RULES[name](_Edge(node, slot, along.axis, output, operand), along)
        if result is None:
            return None
        if isinstance(result, tuple):
            return self._numbered(*result, operand)
        if operand[result : result + 1] != (output[along.axis],):  # all examples share it
            return None
        return _Owners(along.inner * math.prod(operand[result + 1 :]), along.period, along.ids)

    def _numbered(self, axis: int, ids: Tensor, shape: Shape) -> _Owners | None:
        if len(ids) != shape[axis]:
            return None
        after, layout = math.prod(shape[axis + 1 :]), layout_of(ids, self._examples)
        if isinstance(layout, Regular):
            return _Owners(layout.inner * after, self._examples)
        return _Owners(after, len(ids), ids)

    def _combined(self, one: _Owners | None, other: _Owners | None, shape: Shape) -> _Owners | None:
        if one is None or other is None:
            return None
        if one.ids is None and other.ids is None:
            return one if one == other else None
        first, second = _along(one, shape), _along(other, shape)
        if first is None or second is None or first.axis != second.axis:
            return None
        a, b = first.each(shape[first.axis]), second.each(shape[first.axis])
        if not ((a == b) | (a == NO_EXAMPLE) | (b == NO_EXAMPLE)).all():
            return None
        return self._numbered(first.axis, a.maximum(b), shape)
