"""Sums over examples of each gradient's square, or of its absolute value."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from limpet.gradients.engine import Deltas
from limpet.gradients.graph import Node
from limpet.gradients.planning import Plan
from limpet.gradients.routes import Use
from limpet.gradients.rules.base import Layout, Site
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
    ) -> "_ChunkSums":
        return _ChunkSums(self, plan, plan.uses if names is None else names)

    def means(self, task: Task, examples: int) -> dict[str, Tensor]:
        """Over all of the task's processes."""
        totals = task.total(self._totals)
        return {
            name: totals[name].div_(examples).to(p.device, wide_dtype(p)).contiguous()
            for name, p in self._parameters.items()
            if name in totals
        }

    def power(self, values: Tensor, scratch: Hashable = None) -> Tensor:
        """Naming a scratch buffer reuses it: on a CPU, fresh pages cost more than the squaring."""
        out = None
        if scratch is not None and values.is_contiguous():
            key = (scratch, values.device, values.dtype)
            if key not in self._scratch or len(self._scratch[key]) < values.numel():
                self._scratch[key] = values.new_empty(values.numel())
            out = self._scratch[key][: values.numel()].view(values.shape)
        return torch.mul(values, values, out=out) if self._squares else torch.abs(values, out=out)

    def add_power(self, total: Tensor | None, values: Tensor, scratch: Hashable = None) -> Tensor:
        if total is None:
            return self.power(values, scratch)
        return total.addcmul_(values, values) if self._squares else total.add_(values.abs())

    def add_gradient(self, name: str, gradient: Tensor) -> None:
        self._totals[name] = self.add_power(self._totals.get(name), gradient)

    def add_gradients(self, name: str, gradients: Tensor) -> None:
        """Take (examples, *shape) gradients, and overwrite them."""
        if len(gradients) == 1 or (gradients.is_cpu and gradients[0].numel() > _LARGE_GRADIENT):
            for gradient in gradients:  # one fused sweep each, in place of three
                self.add_gradient(name, gradient)
        else:
            powers = gradients.mul_(gradients) if self._squares else gradients.abs_()
            self.add_sum(name, _sum_examples(powers))

    def add_sum(self, name: str, values: Tensor) -> None:
        self._totals[name] = self._totals[name].add_(values) if name in self._totals else values

    def add_rows(self, name: str, rows: Tensor, gradients: Tensor) -> None:
        if name not in self._totals:
            self._totals[name] = gradients.new_zeros(self._parameters[name].shape)
        self._totals[name].index_add_(0, rows, self.power(gradients))


def _sum_examples(values: Tensor) -> Tensor:
    """`values.sum(0)` in the values' own memory order, which torch would give up."""
    order = sorted(range(1, values.ndim), key=values.stride, reverse=True)
    total = values.permute(0, *order).sum(0)
    return total.permute([order.index(axis) for axis in range(1, values.ndim)])


class _ChunkSums:
    def __init__(self, sums: DiagonalSums, plan: Plan, names: Iterable[str]) -> None:
        self._sums = sums
        self._one_row: dict[str, Use] = {}
        self._by_example: list[_ExampleSums] = []
        for name in names:
            first, *others = uses = plan.uses[name]
            separable = type(first.site) in (Linear, Shift) and first.rearranged
            if separable and not others and plan.layouts[first.site].positions == 1:
                self._one_row[name] = first
            else:
                self._by_example.append(_ExampleSums(sums, name, uses, plan.layouts))
        self._delta_powers: dict[Node, Tensor | None] = {
            use.site.node: None for use in self._one_row.values()
        }

    def add(self, deltas: Deltas) -> None:
        for place, (node, total) in enumerate(self._delta_powers.items()):
            if node in deltas:
                self._delta_powers[node] = self._sums.add_power(total, deltas[node], place)
        for sums in self._by_example:
            sums.add(deltas)

    def finish(self) -> None:
        # With one row an example, (δ aᵀ)² = δ² (a²)ᵀ: one product serves all examples and passes.
        for name, use in self._one_row.items():
            site, powers = use.site, self._delta_powers[use.site.node]
            if powers is not None:
                inputs = site.inputs
                inputs = None if inputs is None else self._sums.power(inputs, "inputs")[None]
                total = use.pull_back(site.gradients(inputs, site.rows(powers)[None]))
                self._sums.add_sum(name, total[0])
        for sums in self._by_example:
            sums.finish()


@dataclass
class _Term:
    """Uses that one evaluation of a rule serves, their positions laid end to end."""

    use: Use
    layouts: dict[Site, Layout]

    def __post_init__(self) -> None:
        inputs = [
            layout.by_example(site.inputs)
            for site, layout in self.layouts.items()
            if site.inputs is not None
        ]
        self.inputs = _join_positions(inputs) if inputs else None

    def delta(self, deltas: Deltas, like: Tensor) -> Tensor:
        return _join_positions(
            [
                layout.by_example(
                    site.rows(
                        deltas[site.node]
                        if site.node in deltas
                        else like.new_zeros(site.output_shape)
                    )
                )
                for site, layout in self.layouts.items()
            ]
        )


def _join_positions(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim=1)


def _terms(uses: list[Use], layouts: dict[Site, Layout]) -> list[_Term]:
    """The steps of a recurrent layer make one large product, not many of rank one."""
    groups: dict[object, list[Use]] = {}
    for index, use in enumerate(uses):
        joinable = use.plain and type(use.site) is Linear
        groups.setdefault(("linear", use.transposed) if joinable else index, []).append(use)
    terms = [_Term(same[0], {u.site: layouts[u.site] for u in same}) for same in groups.values()]
    return sorted(terms, key=lambda term: _sparse_site(term.use) is not None)


def _sparse_site(use: Use) -> Embedding | None:
    direct = use.plain and not use.transposed
    return use.site if direct and isinstance(use.site, Embedding) else None


class _ExampleSums:
    """Forms one parameter's per-example gradients, a few examples at a time."""

    def __init__(
        self, sums: DiagonalSums, name: str, uses: list[Use], layouts: dict[Site, Layout]
    ) -> None:
        self._sums = sums
        self._name = name
        self._terms = _terms(uses, layouts)
        self._passes_at_once = min(use.site.passes_at_once for use in uses)
        self._size = max(use.gradient_size for use in uses) + sum(
            use.site.prepared_size * layouts[use.site].positions for use in uses
        )
        self._waiting: list[list[Tensor]] = []

    def add(self, deltas: Deltas) -> None:
        if not deltas:
            return
        like = next(iter(deltas.values()))
        self._waiting.append([term.delta(deltas, like) for term in self._terms])
        if len(self._waiting) == self._passes_at_once:
            self.finish()

    def finish(self) -> None:
        passes, self._waiting = self._waiting, []
        if not passes:
            return
        if len(self._terms) == 1 and (table := _sparse_site(self._terms[0].use)):
            tokens = self._terms[0].inputs
            assert tokens is not None
            for (delta,) in passes:
                self._sums.add_rows(self._name, *table.sparse_gradients(tokens, delta))
            return
        step = piece_size(self._size, passes[0][0])
        for start in range(0, len(passes[0][0]), step):
            piece = slice(start, start + step)
            prepared = [
                None if term.inputs is None else term.use.site.prepare(term.inputs[piece])
                for term in self._terms
            ]
            for deltas in passes:
                gradients = self._gradients(prepared, [delta[piece] for delta in deltas])
                self._sums.add_gradients(self._name, gradients)

    def _gradients(self, prepared: list[Tensor | None], deltas: list[Tensor]) -> Tensor:
        total = None
        for term, inputs, delta in zip(self._terms, prepared, deltas, strict=True):
            if total is not None and inputs is not None and (table := _sparse_site(term.use)):
                table.add_to(total, inputs, delta)  # spares a second table for a tied embedding
            else:
                gradients = term.use.pull_back(term.use.site.gradients(inputs, delta))
                total = gradients if total is None else total.add_(gradients)
        assert total is not None
        return total
