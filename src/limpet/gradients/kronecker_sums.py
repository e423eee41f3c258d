"""Sums of outer products for each layer that has Kronecker factors."""

import math
import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from limpet.gradients.backward import Deltas, Reducer
from limpet.gradients.diagonal_sums import DiagonalSums, piece_size
from limpet.gradients.graph import RESHAPES, Graph, Node, operation, output_shape
from limpet.gradients.layer_sums import LayerSums, Totals, layer_term
from limpet.gradients.layouts import Layout
from limpet.gradients.planning import Plan
from limpet.gradients.routes import Use
from limpet.gradients.rules.base import Product
from limpet.gradients.rules.convolution import Convolution
from limpet.gradients.rules.elementwise import Shift
from limpet.gradients.rules.linear import Linear
from limpet.gradients.rules.normalisation import ChannelBias
from limpet.likelihoods import Distribution
from limpet.support.precision import wide_dtype
from limpet.task import Task
from limpet.terms import Term
from limpet.terms.layers import Block, Blocks

WIDEST_SIDE = 8192
MANY_BYTES = 2**30
_TOO_WIDE = "a side is too wide to store"


class KroneckerSums:
    """Factors for the layers that have them, and the diagonal for every other parameter."""

    def __init__(self, parameters: dict[str, Tensor], rank: int | None = None) -> None:
        self._parameters = parameters
        self._rank = rank
        self._bytes = 0
        self.diagonal = DiagonalSums(parameters)
        self.unfactored: dict[str, str] = {}
        """Why a parameter gets the diagonal. Once it has, it always does."""
        self._layers: dict[Blocks, LayerSums] = {}

    def add_gradient(self, name: str, gradient: Tensor) -> None:
        self.unfactored.setdefault(name, "it is on the general path")
        self.diagonal.add_gradient(name, gradient)

    def factors(self, task: Task, examples: int, merges: bool) -> list[Term]:
        """Over all of the task's processes. Each layer's sums are freed as they are used."""
        own = {
            (blocks, key): values
            for blocks in list(self._layers)
            for key, values in self._layers.pop(blocks).totals(task.processes.rank).items()
        }
        layers: dict[Blocks, Totals] = {}
        for (blocks, key), values in task.total(own).items():
            layers.setdefault(blocks, {})[key] = values
        return [layer_term(b, totals, examples, self._rank, merges) for b, totals in layers.items()]

    def start(self, plan: Plan, distribution: Distribution) -> list[Reducer]:
        biases = {
            node: name
            for name, uses in plan.uses.items()
            if name not in self.unfactored and (node := _biased_node(plan.graph, uses)) is not None
        }
        masks = _masks(distribution)
        layers, too_wide, bytes_before, rank = [], [], self._bytes, self._rank
        for name, uses in plan.uses.items():
            site = uses[0].site
            if name in self.unfactored or not isinstance(site, Product):
                continue
            routed = "the data routes its rows" if plan.is_routed(name) else None
            if reason := _why_unfactored(uses, dense=rank is None) or routed:
                self.unfactored[name] = reason
                too_wide += [name] if reason == _TOO_WIDE else []
                continue
            stored_inputs_first = isinstance(site, Linear) and not uses[0].transposed
            blocks: Blocks = (Block(name, uses[0].shape, stored_inputs_first),)
            if (bias := biases.get(site.node)) is not None:
                blocks += (Block(bias, plan.uses[bias][0].shape),)
            if blocks not in self._layers:
                self._layers[blocks] = LayerSums(blocks, site.groups, site.input_order(), rank)
                entries = _factor_entries(blocks, site.groups) if rank is None else 0
                self._bytes += entries * wide_dtype(self._parameters[name]).itemsize
            sums, layout = self._layers[blocks], plan.layouts[site]
            layers.append(_LayerChunk(sums, uses, site, layout, distribution, masks))
        _warn_of_size(too_wide, bytes_before, self._bytes)  # no factor is allocated yet

        factored = {block.name for layer in layers for block in layer.sums.blocks}
        rest = [name for name in plan.uses if name not in factored]
        for name in rest:
            self.unfactored.setdefault(name, "it is not the weight or bias of a factored layer")
        return [*layers, *self.diagonal.start(plan, distribution, rest)]


def _why_unfactored(uses: list[Use], *, dense: bool) -> str | None:
    use, site = uses[0], uses[0].site
    assert isinstance(site, Product)
    if len(uses) > 1:
        return "it is tied or used more than once"
    if not use.plain or use.part is not None:
        return "it is transformed before its use"
    if isinstance(site, Convolution) and site.transposed:
        return "it belongs to a transposed convolution"
    block = Block("", use.shape)
    if dense and max(block.shape[0] // site.groups, block.columns) > WIDEST_SIDE:
        return _TOO_WIDE
    return None


def _factor_entries(blocks: Blocks, groups: int) -> int:
    outputs = blocks[0].outputs_first[0] // groups
    return groups * (outputs**2 + sum(block.columns for block in blocks) ** 2)


def _warn_of_size(too_wide: list[str], bytes_before: int, bytes_now: int) -> None:
    if too_wide:
        warnings.warn(
            f"{too_wide[0]!r} ({len(too_wide)} weights in all) has a side wider than "
            f"{WIDEST_SIDE:,}, whose Kronecker factor would not fit. It gets the diagonal Fisher. "
            "With `rank=32`, no side is too wide.",
            stacklevel=2,
        )
    if bytes_before <= MANY_BYTES < bytes_now:
        warnings.warn(
            f"This task's Kronecker factors take {bytes_now:,} bytes, and several times that while "
            "they are computed. If that does not fit, set `rank=32`, use DiagonalFisher, or leave "
            "the widest layers out with `parameters=`.",
            stacklevel=2,
        )


def _biased_node(graph: Graph, uses: list[Use]) -> Node | None:
    """The product that a parameter is the bias of, if that is its only use."""
    use, site = uses[0], uses[0].site
    is_plain = len(uses) == 1 and use.plain and use.part is None
    if not is_plain or type(site) not in (Shift, ChannelBias):
        return None
    if operation(site.node) in ("Addmm", "Convolution"):
        return site.node if use.shape == site.output_shape[1:2] else None
    if operation(site.node) != "Add" or use.shape != site.output_shape[-1:]:
        return None
    # On inputs that are not contiguous, nn.Linear multiplies, reshapes and then adds.
    source = site.node.next_functions[1 - site.slot][0]
    while source is not None and len(graph.consumers[source]) == 1:
        if operation(source) == "Mm":
            unbroadcast = (math.prod(site.output_shape[:-1]), *use.shape) == output_shape(source)
            return source if unbroadcast else None
        if operation(source) not in RESHAPES:
            break
        source = source.next_functions[0][0]
    return None


def _masks(distribution: Distribution) -> list[Tensor]:
    """Those of the inputs and the outputs that leave something out, as (examples, positions)."""
    masks = [distribution.counted, *distribution.prediction.input_masks]
    return [mask.bool() for mask in masks if not mask.all()]


def _by_vector(values: Tensor, vectors: int) -> Tensor:
    """Each vector's positions (perhaps several outputs each), or else the example's as one."""
    return values.reshape(len(values), 1 if values.shape[1] % vectors else vectors, -1)


def _row_weights(distribution: Distribution, piece: slice, vectors: int) -> Tensor | None:
    """A vector counts in A as its predictions do in G, or if it has none, as its example's do."""
    if distribution.weights is None:
        return None
    counted = _by_vector(distribution.counted[piece], vectors)
    weights = _by_vector(distribution.weights[piece], vectors).where(counted, 0).sum(2)
    counts = counted.sum(2)
    mean = weights.sum(1, keepdim=True) / counts.sum(1, keepdim=True).clamp_min(1)
    return (weights / counts).where(counts > 0, mean).expand(-1, vectors)


@dataclass
class _LayerChunk:
    sums: LayerSums
    uses: list[Use]
    site: Product
    layout: Layout
    distribution: Distribution
    masks: list[Tensor]
    reached: Tensor | None = None
    """Which vectors any backward pass has reached, as (examples, vectors)."""

    def add(self, deltas: Deltas) -> None:
        vectors = self.site.output_vectors(self.layout.by_example(deltas[self.site.node]))
        self.sums.add_outputs(vectors)
        if self.masks:
            reached = vectors.any(3).any(1)
            self.reached = reached if self.reached is None else self.reached | reached

    def _present(self, reached: Tensor) -> Tensor:
        """Padding stays out of A. A masked position that others read, such as a prompt, is kept."""
        unmasked = torch.ones_like(reached)
        for mask in self.masks:
            unmasked &= _by_vector(mask, reached.shape[1]).any(2).to(reached.device)
        return reached | unmasked

    def finish(self) -> None:
        if self.masks and self.reached is None:
            return
        present = None if self.reached is None else self._present(self.reached)
        assert self.site.inputs is not None
        inputs = self.layout.by_example(self.site.inputs)
        # Pieces are larger than the diagonal's, since each costs a pass over the factor.
        step = 4 * piece_size(self.site.prepared_size * self.layout.positions, inputs)
        for start in range(0, len(inputs), step):
            piece = slice(start, start + step)
            vectors = self.site.input_vectors(inputs[piece])
            weights = _row_weights(self.distribution, piece, vectors.shape[2])
            if present is not None:
                weights = (
                    present[piece] if weights is None else weights.to(vectors) * present[piece]
                )
            self.sums.add_inputs(vectors, weights)
