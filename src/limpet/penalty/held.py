"""Terms together with the weights that they are centred on."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from limpet.support.precision import wide_dtype
from limpet.terms import Term
from limpet.weights.anchors import Anchor

AnchorOf = Callable[[str, Term], Anchor]


@dataclass(frozen=True, eq=False)
class TermGroup:
    """`Σ_terms Δᵀ C Δ + offset`, for terms of one structure that share weights and anchors."""

    terms: tuple[Term, ...]
    anchors: dict[str, Anchor]
    offset: Tensor | None = None
    """The constant left when elementwise terms with different anchors are summed into one."""

    @property
    def structure(self) -> type[Term]:
        return self.terms[0].structure

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.terms[0].shapes)

    @property
    def tensors(self) -> list[Tensor]:
        return [
            *(tensor for term in self.terms for tensor in term.encode()[1].values()),
            *(tensor for anchor in self.anchors.values() for tensor in anchor.tensors),
            *(() if self.offset is None else (self.offset,)),
        ]

    def anchored(self, anchor_of: AnchorOf) -> "TermGroup":
        anchors = {name: anchor_of(name, self.terms[0]) for name in self.names}
        like = anchors[self.names[0]].tensors[0]
        return TermGroup(
            self.terms, anchors, like.new_zeros(()) if self.structure.elementwise else None
        )

    def decayed(self, decay: float) -> "TermGroup":
        if decay == 1:
            return self
        terms = tuple(term.decayed(decay) for term in self.terms)
        return TermGroup(terms, self.anchors, None if self.offset is None else self.offset * decay)

    def joined(self, newer: "TermGroup") -> "TermGroup":
        """The terms of both, on the anchors of the newer."""
        *terms, last = self.terms
        for term in newer.terms:
            both = last.absorb(term)
            *kept, last = last.beside(term) if both is None else (both,)
            terms += kept
        return replace(newer, terms=(*terms, last))

    def plus(
        self, newer: "TermGroup", weights: Mapping[str, Tensor] | None
    ) -> tuple["TermGroup", ...]:
        """The sum of two that keep their own anchors: one if it can be, and else both."""
        (old,), (new,) = self.terms, newer.terms
        alike = all(self.anchors[n].copied == newer.anchors[n].copied for n in self.names)
        both = old.absorb(new) if old.elementwise and alike and weights is not None else None
        if both is None or weights is None or self.offset is None:
            old, new = old.beside(new)
            return replace(self, terms=(old,)), replace(newer, terms=(new,))
        # The sum is one quadratic, centred on the anchors' weighted mean, plus a constant.
        olds, news, totals = old.diagonal(), new.diagonal(), both.diagonal()
        anchors, offset = {}, self.offset
        for name, anchor in newer.anchors.items():
            first, second = (held.anchors[name].flattened(weights[name]) for held in (self, newer))
            old_share = (olds[name] / totals[name]).where(totals[name] > 0, 0)
            gap = first - second
            offset = offset + (news[name] * old_share * gap * gap).sum()
            anchors[name] = Anchor(second.lerp(first, old_share), (), anchor.base)
        return (TermGroup((both,), anchors, offset),)

    def without(self, names: Collection[str]) -> "TermGroup | None":
        """Restricted to the other weights, or None if there are none."""
        anchors = {name: anchor for name, anchor in self.anchors.items() if name not in names}
        if len(anchors) in (0, len(self.anchors)):
            return self if anchors else None
        return TermGroup(tuple(term.without(names) for term in self.terms), anchors, self.offset)

    def renamed(self, new_names: Mapping[str, str]) -> "TermGroup":
        anchors = {new_names.get(name, name): anchor for name, anchor in self.anchors.items()}
        return TermGroup(
            tuple(term.renamed(new_names) for term in self.terms), anchors, self.offset
        )

    def fitted(self, weights: Mapping[str, Tensor]) -> "TermGroup":
        like = weights[self.names[0]]
        return TermGroup(
            tuple(term.fitted(weights) for term in self.terms),
            {name: anchor.fitted(weights[name]) for name, anchor in self.anchors.items()},
            None if self.offset is None else self.offset.to(like.device, wide_dtype(like)),
        )
