"""A term as one process of a sharded model sees it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from limpet.distributed.fsdp import Shard
from limpet.terms.base import Term, Turn
from limpet.weights.changes import Change, Thin

Shards = Mapping[str, Shard]


def cut_term(term: Term, shards: Shards) -> Term:
    """The term on this process's part of each weight. It shares no memory with the whole one."""
    own = term.resharded(lambda name, values: shards[name].cut_out(values))
    if own is not None:
        return own
    values, tensors = term.encode()
    copy = term.decode(term.shapes, values, {key: each.clone() for key, each in tensors.items()})
    return Sharded.of(copy, shards)


@dataclass(frozen=True, eq=False)
class Sharded(Term):
    """For a structure that mixes a weight's rows: every process keeps it whole.

    It takes and gives this process's parts, and so every process must multiply at the same time.
    Of a thin change only the left factor is gathered, and of a dense one, one layer at a time.
    """

    whole: Term
    shards: dict[str, Shard]

    tag = "sharded"

    @classmethod
    def of(cls, whole: Term, shards: Shards) -> Self:
        own = {name: shards[name] for name in whole.shapes}
        return cls({name: shard.own_shape for name, shard in own.items()}, whole, own)

    @property
    def structure(self) -> type[Term]:
        return self.whole.structure

    @property
    def copies_base(self) -> bool:  # type: ignore[override]
        return self.whole.copies_base

    def _joined(self, parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: shard.join(parts[name]).to(parts[name]) for name, shard in self.shards.items()
        }

    def _cut(self, wholes: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: self.shards[name].cut_out(values) for name, values in wholes.items()}

    def multiply(self, changes: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self._cut(self.whole.multiply(self._joined(changes)))

    @classmethod
    def add_products(
        cls,
        terms: Sequence[Self],
        changes: Mapping[str, Tensor],
        weight: float,
        totals: dict[str, Tensor],
    ) -> None:
        first, wholes, products = terms[0], [term.whole for term in terms], dict[str, Tensor]()
        first.whole.add_products(wholes, first._joined(changes), weight, products)
        for name, product in products.items():
            part = first.shards[name].cut(product)
            totals[name] = totals[name].add_(part) if name in totals else part.clone()

    def multiply_thin(self, changes: Mapping[str, Change]) -> Mapping[str, Change]:
        wholes: dict[str, Change] = {}
        for name, shard in self.shards.items():
            if isinstance(part := changes[name], Thin):
                wholes[name] = Thin(shard.join(part.left).to(part.left), part.right, shard.shape)
            else:
                wholes[name] = shard.join(part).to(part)
        return {
            name: Thin(self.shards[name].cut(product.left), product.right, self.shapes[name])
            if isinstance(product, Thin)
            else self.shards[name].cut(product)
            for name, product in self.whole.multiply_thin(wholes).items()
        }

    def diagonal(self) -> dict[str, Tensor]:
        return self._cut(self.whole.diagonal())

    def scaled(self, factor: float) -> Self:
        return replace(self, whole=self.whole.scaled(factor))

    def decayed(self, decay: float) -> Self:
        return replace(self, whole=self.whole.decayed(decay))

    def absorb(self, newer: Self) -> Self | None:
        both = self.whole.absorb(newer.whole)
        return None if both is None else replace(self, whole=both)

    def beside(self, newer: Self) -> tuple[Self, Self]:
        old, new = self.whole.beside(newer.whole)
        return replace(self, whole=old), replace(newer, whole=new)

    def fitted(self, weights: Mapping[str, Tensor]) -> Self:
        outlines = {n: weights[n].new_zeros(()).expand(s.shape) for n, s in self.shards.items()}
        return replace(self, whole=self.whole.fitted(outlines))

    def renamed(self, new_names: Mapping[str, str]) -> Self:
        shards = {new_names.get(name, name): shard for name, shard in self.shards.items()}
        return self.of(self.whole.renamed(new_names), shards)

    def without(self, names: Collection[str]) -> Self:
        return self.of(self.whole.without(names), self.shards)

    def encode(self) -> tuple[dict[str, object], dict[str, Tensor]]:
        return self.whole.encode()

    @classmethod
    def preconditioner(cls, terms: Sequence[Self]) -> Turn:
        shards = {name: shard for term in terms for name, shard in term.shards.items()}
        whole_turn = terms[0].whole.preconditioner([term.whole for term in terms])

        def turn(gradients: Mapping[str, Tensor], damping: Mapping[str, float]) -> None:
            parts = {name: gradients[name] for name in shards if name in gradients}
            wholes = {name: shards[name].join(part).to(part) for name, part in parts.items()}
            whole_turn(wholes, damping)
            for name, part in parts.items():
                part.copy_(shards[name].cut(wholes[name]))

        return turn
