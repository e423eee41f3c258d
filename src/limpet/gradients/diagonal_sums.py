"""Sums over examples of each gradient's square, or of its absolute value."""

import math
from collections.abc import Hashable, Iterable

import torch
from torch import Tensor

from limpet.gradients import position_pairs
from limpet.gradients.backward import Deltas, Reducer
from limpet.gradients.graph import Node
from limpet.gradients.layouts import Layout, Routed
from limpet.gradients.planning import Plan
from limpet.gradients.routes import Use, by_part
from limpet.gradients.rules.base import Site
from limpet.gradients.rules.convolution import Convolution
from limpet.gradients.rules.elementwise import Shift
from limpet.gradients.rules.embedding import Embedding
from limpet.gradients.rules.linear import Linear
from limpet.likelihoods import Distribution
from limpet.support.precision import wide_dtype
from limpet.task import Task

# How many numbers of per-example gradients and patches exist at once: on a CPU, for each thread.
CPU_PIECE = 2**20
ACCELERATOR_PIECE = 2**26
_LARGE_GRADIENT = 2**15


def piece_size(numbers_an_example: int, like: Tensor) -> int:
    if not like.is_cpu:
        return max(1, ACCELERATOR_PIECE // max(1, numbers_an_example))
    threads, fitting = torch.get_num_threads(), CPU_PIECE // max(1, numbers_an_example)
    return threads * fitting or max(1, threads * CPU_PIECE // numbers_an_example)


class DiagonalSums:
    """Σ |gradient|^power over examples and passes, by name, for a power of 1 or 2."""

    def __init__(self, parameters: dict[str, Tensor], power: int = 2) -> None:
        self._parameters = parameters
        self._squares = power == 2
        self._totals: dict[str, Tensor] = {}
        self._scratch: dict[Hashable, Tensor] = {}

    def start(
        self, plan: Plan, distribution: Distribution, names: Iterable[str] | None = None
    ) -> list[Reducer]:
        reducers: list[Reducer] = []
        one_row: dict[Node, list[tuple[str, Use]]] = {}
        for name in plan.uses if names is None else names:
            for uses in by_part(plan.uses[name]).values():
                if _has_one_row(uses, plan.layouts):
                    one_row.setdefault(uses[0].site.node, []).append((name, uses[0]))
                elif self._squares and _has_few_places(uses, plan.layouts):
                    reducers.append(_PairSums(self, name, uses, plan.layouts))
                else:
                    reducers.append(_ExampleSums(self, name, uses, plan.layouts))
        return reducers + [_OneRow(self, named) for named in one_row.values()]

    def means(self, task: Task, examples: int) -> dict[str, Tensor]:
        """Over all of the task's processes."""
        totals = task.total(self._totals)
        return {
            name: totals[name].div_(examples).to(p.device, wide_dtype(p)).contiguous()
            for name, p in self._parameters.items()
            if name in totals
        }

    def scratch(self, purpose: Hashable, shape: tuple[int, ...], like: Tensor) -> Tensor:
        """A buffer that is used again and again: on a CPU, fresh pages cost more than squaring."""
        key, size = (purpose, like.device, like.dtype), math.prod(shape)
        if key not in self._scratch or len(self._scratch[key]) < size:
            self._scratch[key] = like.new_empty(size + size // 16)  # the first chunk is a bit short
        return self._scratch[key][:size].view(shape)

    def power(self, values: Tensor, scratch: Hashable = None) -> Tensor:
        reuses = scratch is not None and values.is_contiguous()
        out = self.scratch(scratch, values.shape, values) if reuses else None
        return torch.mul(values, values, out=out) if self._squares else torch.abs(values, out=out)

    def add_power(self, total: Tensor | None, values: Tensor, scratch: Hashable = None) -> Tensor:
        if total is None:
            return self.power(values, scratch)
        return total.addcmul_(values, values) if self._squares else total.add_(values.abs())

    def total(self, name: str, part: int | None, like: Tensor) -> Tensor:
        """To be added to in place. It is laid out in memory as `like` is, if that has its shape."""
        if name not in self._totals:
            shape = self._parameters[name].shape
            same = like.shape == shape and 0 not in like.stride()
            self._totals[name] = torch.zeros_like(like) if same else like.new_zeros(shape)
        return self._totals[name] if part is None else self._totals[name][part]

    def add_gradient(self, name: str, gradient: Tensor) -> None:
        total = self.total(name, None, gradient)
        self.add_power(total, gradient.to(total.device))

    def add_gradients(self, name: str, part: int | None, gradients: Tensor) -> None:
        """Take (examples, *shape) gradients, and overwrite them."""
        total = self.total(name, part, gradients[0])
        gradients = gradients.to(total.device)
        if len(gradients) == 1 or (gradients.is_cpu and total.numel() > _LARGE_GRADIENT):
            for gradient in gradients:  # one fused operation each, in place of three
                self.add_power(total, gradient)
        else:
            total += _sum_examples(gradients.mul_(gradients) if self._squares else gradients.abs_())


def _sum_examples(values: Tensor) -> Tensor:
    """`values.sum(0)` in the values' own memory order, which torch would give up."""
    order = sorted(range(1, values.ndim), key=values.stride, reverse=True)
    total = values.permute(0, *order).sum(0)
    return total.permute([order.index(axis) for axis in range(1, values.ndim)])


def _has_one_row(uses: list[Use], layouts: dict[Site, Layout]) -> bool:
    first, *others = uses
    separable = isinstance(first.site, Linear) or type(first.site) is Shift
    return separable and first.rearranged and not others and layouts[first.site].positions == 1


def _has_few_places(uses: list[Use], layouts: dict[Site, Layout]) -> bool:
    first, *others = uses
    if (
        others
        or not first.plain
        or first.transposed
        or not isinstance(site := first.site, Convolution)
    ):
        return False
    return position_pairs.suits(site, layouts[site].positions)


class _OneRow:
    """With one row an example, (δ aᵀ)² = δ² (a²)ᵀ: one product serves all examples and passes.

    The operands of one node, a weight and its bias, share their δ².
    """

    def __init__(self, sums: DiagonalSums, named: list[tuple[str, Use]]) -> None:
        self._sums = sums
        self._named = named
        self.uses = [use for _, use in named]
        self._powers: Tensor | None = None

    def add(self, deltas: Deltas) -> None:
        name, use = self._named[0]
        self._powers = self._sums.add_power(self._powers, deltas[use.site.node], (name, use.part))

    def finish(self) -> None:
        sums, powers, self._powers = self._sums, self._powers, None
        if powers is None:
            return
        for name, use in self._named:
            inputs = use.site.inputs
            inputs = None if inputs is None else sums.power(inputs, "inputs")[None]
            (values,) = use.pull_back(use.site.gradients(inputs, use.site.rows(powers)[None]))
            total = sums.total(name, use.part, values)
            total += values.to(total.device)


class _Term:
    """Uses that one evaluation of a rule serves, their positions concatenated."""

    def __init__(self, uses: list[Use], layouts: dict[Site, Layout]) -> None:
        self.use = uses[0]
        self._layouts = [(use.site, layouts[use.site]) for use in uses]
        direct = self.use.plain and not self.use.transposed
        site = self.use.site
        self.table = site if direct and isinstance(site, Embedding) else None

    def rows(self, deltas: Deltas) -> list[Tensor]:
        like = next(iter(deltas.values()))
        return [
            site.rows(
                deltas[site.node] if site.node in deltas else like.new_zeros(site.output_shape)
            )
            for site, _ in self._layouts
        ]

    def inputs(self, piece: slice) -> Tensor | None:
        rows = [site.inputs for site, _ in self._layouts if site.inputs is not None]
        return self.by_example(rows, piece) if rows else None

    def by_example(self, rows: list[Tensor], piece: slice) -> Tensor:
        parts = [at.by_example(r, piece) for (_, at), r in zip(self._layouts, rows, strict=True)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


def _terms(uses: list[Use], layouts: dict[Site, Layout]) -> list[_Term]:
    """The steps of a recurrent layer make one large product, not many of rank one."""
    groups: dict[object, list[Use]] = {}
    for index, use in enumerate(uses):
        joinable = use.plain and isinstance(use.site, Linear)
        groups.setdefault(("linear", use.transposed) if joinable else index, []).append(use)
    terms = [_Term(same, layouts) for same in groups.values()]
    return sorted(terms, key=lambda term: term.table is not None)


def _gathered_size(site: Site, layout: Layout) -> int:
    """How many numbers `by_example` copies for each row, about."""
    row = math.prod(site.output_shape) // math.prod(site.output_shape[a] for a in site.row_axes)
    return 2 * row if isinstance(layout, Routed) else 0


def _as_channels(deltas: Iterable[Tensor]) -> Tensor:
    """Each (examples, positions, channels, ...), concatenated with the channels last in memory."""
    return torch.cat([delta.movedim(2, -1) for delta in deltas], -1).movedim(-1, 2)


class _ExampleSums:
    """Forms the per-example gradients of one parameter or part, a few examples at a time."""

    def __init__(
        self, sums: DiagonalSums, name: str, uses: list[Use], layouts: dict[Site, Layout]
    ) -> None:
        self._sums = sums
        self._name = name
        self.uses = uses
        self._part = uses[0].part
        self._examples = layouts[uses[0].site].examples
        self._terms = _terms(uses, layouts)
        self._layouts = layouts
        self._passes_at_once = min(use.site.passes_at_once for use in uses)
        self._waiting: list[list[list[Tensor]]] = []

    def add(self, deltas: Deltas) -> None:
        self._waiting.append([term.rows(deltas) for term in self._terms])
        if len(self._waiting) == self._passes_at_once:
            self.finish()

    def finish(self) -> None:
        passes, self._waiting = self._waiting, []
        if not passes:
            return
        terms, like = self._terms, passes[0][0][0]
        is_sparse = len(terms) == 1 and terms[0].table is not None
        stacked = len(passes) if all(use.site.stacks_passes for use in self.uses) else 1
        step = piece_size(self._size(is_sparse, stacked), like)
        for start in range(0, self._examples, step):
            piece = slice(start, start + step)
            prepared = [
                None if (inputs := term.inputs(piece)) is None else term.use.site.prepare(inputs)
                for term in terms
            ]
            by_pass: Iterable[list[Tensor]] = (
                [term.by_example(r, piece) for term, r in zip(terms, rows, strict=True)]
                for rows in passes
            )
            if stacked > 1:
                by_pass = [list(map(_as_channels, zip(*by_pass, strict=True)))]
            for deltas in by_pass:
                if is_sparse:
                    self._add_tokens(prepared[0], deltas[0])
                else:
                    self._sums.add_gradients(
                        self._name, self._part, self._gradients(prepared, deltas)
                    )

    def _size(self, is_sparse: bool, stacked: int) -> int:
        """How many numbers an example needs."""
        sites = [(use.site, self._layouts[use.site]) for use in self.uses]
        rows = sum((s.prepared_size + _gathered_size(s, at)) * at.positions for s, at in sites)
        if is_sparse:
            return rows + sum(s.output_shape[-1] * at.positions for s, at in sites)
        return rows + stacked * max(use.gradient_size for use in self.uses)

    def _add_tokens(self, tokens: Tensor | None, delta: Tensor) -> None:
        table = self._terms[0].table
        assert table is not None
        assert tokens is not None
        rows, gradients = table.sparse_gradients(tokens, delta)
        total = self._sums.total(self._name, self._part, gradients[0])
        total.index_add_(0, rows, self._sums.power(gradients))

    def _gradients(self, prepared: list[Tensor | None], deltas: list[Tensor]) -> Tensor:
        total = None
        for term, inputs, delta in zip(self._terms, prepared, deltas, strict=True):
            if total is not None and inputs is not None and term.table is not None:
                # This avoids a second table for a tied embedding.
                term.table.add_to(total, inputs.to(total.device), delta.to(total.device))
            else:
                gradients = term.use.pull_back(term.use.site.gradients(inputs, delta))
                total = gradients if total is None else total.add_(gradients.to(total.device))
        assert total is not None
        return total


class _PairSums(_ExampleSums):
    """For a convolution on a small map. Few passes are left to `_ExampleSums`."""

    def __init__(
        self, sums: DiagonalSums, name: str, uses: list[Use], layouts: dict[Site, Layout]
    ) -> None:
        super().__init__(sums, name, uses, layouts)
        self._passes_at_once = position_pairs.MOST_PLACES

    def finish(self) -> None:
        (term,), site = self._terms, self.uses[0].site
        assert isinstance(site, Convolution)
        places = self._layouts[site].positions * math.prod(site.output_shape[2:])
        if 4 * len(self._waiting) <= places:
            return super().finish()
        passes, self._waiting = self._waiting, []
        step = piece_size(places**2 * max(site.operand_shape[:2]) // 2, passes[0][0][0])
        for start in range(0, self._examples, step):
            piece = slice(start, start + step)
            inputs, deltas = term.inputs(piece), [term.by_example(r, piece) for (r,) in passes]
            assert inputs is not None
            squares = position_pairs.squared_gradients(site, inputs, deltas)
            total = self._sums.total(self._name, self._part, squares)
            total += squares.to(total.device)
