"""A term on one process's shards of the weights."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from limpet.distributed.fsdp import Shard
from limpet.terms.base import Term
from limpet.terms.defaults import Precondition
from limpet.terms.diagonal import Diagonal
from limpet.weights.changes import Change, Thin

Shards = Mapping[str, Shard]


def shard_term(term: Term, shards: Shards) -> Term:
    """The term on this process's shard of each weight. It shares no memory with the given one."""
    if isinstance(term, Diagonal):
        (name,) = term.shapes
        return term.of(name, shards[name].cut_copy(term.curvature))
    values, tensors = term.encode()
    copy = term.decode(term.shapes, values, {key: each.clone() for key, each in tensors.items()})
    return Sharded.of(copy, shards)


@dataclass(frozen=True, eq=False)
class Sharded(Term):
    """For a structure that mixes a weight's rows: every process keeps the full term.

    It takes and gives this process's shards, and so every process must multiply at the same time.
    Of a thin change only the left factor is gathered, and of a dense one, one layer at a time.
    """

    full: Term
    shards: dict[str, Shard]

    tag = "sharded"

    @classmethod
    def of(cls, full: Term, shards: Shards) -> Self:
        own = {name: shards[name] for name in full.shapes}
        return cls({name: shard.own_shape for name, shard in own.items()}, full, own)

    @property
    def structure(self) -> type[Term]:
        return self.full.structure

    @property
    def copies_base(self) -> bool:  # type: ignore[override]
        return self.full.copies_base

    def _joined(self, parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: shard.join(parts[name]).to(parts[name]) for name, shard in self.shards.items()
        }

    def _cut(self, gathered: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: self.shards[name].cut_copy(values) for name, values in gathered.items()}

    def multiply(self, changes: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self._cut(self.full.multiply(self._joined(changes)))

    @classmethod
    def add_products(
        cls,
        terms: Sequence[Self],
        changes: Mapping[str, Tensor],
        weight: float,
        totals: dict[str, Tensor],
    ) -> None:
        first, gathered, products = terms[0], [term.full for term in terms], dict[str, Tensor]()
        first.full.add_products(gathered, first._joined(changes), weight, products)
        for name, product in products.items():
            part = first.shards[name].cut(product)
            totals[name] = totals[name].add_(part) if name in totals else part.clone()

    def multiply_thin(self, changes: Mapping[str, Change]) -> Mapping[str, Change]:
        gathered: dict[str, Change] = {}
        for name, shard in self.shards.items():
            if isinstance(part := changes[name], Thin):
                gathered[name] = Thin(shard.join(part.left).to(part.left), part.right, shard.shape)
            else:
                gathered[name] = shard.join(part).to(part)
        return {
            name: Thin(self.shards[name].cut(product.left), product.right, self.shapes[name])
            if isinstance(product, Thin)
            else self.shards[name].cut(product)
            for name, product in self.full.multiply_thin(gathered).items()
        }

    def diagonal(self) -> dict[str, Tensor]:
        return self._cut(self.full.diagonal())

    def scaled(self, factor: float) -> Self:
        return replace(self, full=self.full.scaled(factor))

    def decayed(self, decay: float) -> Self:
        return replace(self, full=self.full.decayed(decay))

    def absorb(self, newer: Self) -> Self | None:
        both = self.full.absorb(newer.full)
        return None if both is None else replace(self, full=both)

    def beside(self, newer: Self) -> tuple[Self, Self]:
        old, new = self.full.beside(newer.full)
        return replace(self, full=old), replace(newer, full=new)

    def fitted(self, weights: Mapping[str, Tensor]) -> Self:
        placeholders = {n: weights[n].new_zeros(()).expand(s.shape) for n, s in self.shards.items()}
        return replace(self, full=self.full.fitted(placeholders))

    def renamed(self, new_names: Mapping[str, str]) -> Self:
        shards = {new_names.get(name, name): shard for name, shard in self.shards.items()}
        return self.of(self.full.renamed(new_names), shards)

    def without(self, names: Collection[str]) -> Self:
        return self.of(self.full.without(names), self.shards)

    def encode(self) -> tuple[dict[str, object], dict[str, Tensor]]:
        return self.full.encode()

    @classmethod
    def preconditioner(cls, terms: Sequence[Self]) -> Precondition:
        shards = {name: shard for term in terms for name, shard in term.shards.items()}
        precondition = terms[0].full.preconditioner([term.full for term in terms])

        def apply(gradients: Mapping[str, Tensor], damping: Mapping[str, float]) -> None:
            parts = {name: gradients[name] for name in shards if name in gradients}
            gathered = {name: shards[name].join(part).to(part) for name, part in parts.items()}
            precondition(gathered, damping)
            for name, part in parts.items():
                part.copy_(shards[name].cut(gathered[name]))

        return apply
