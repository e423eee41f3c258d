"""Everything that a penalty holds, and how a task is added to it."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from limpet.distributed.fsdp import Shard
from limpet.penalty.held import AnchorOf, TermGroup
from limpet.support.precision import wide_dtype
from limpet.terms import Curvature
from limpet.weights.record import ModelRecord


@dataclass(frozen=True)
class State:
    """The sum of the finished tasks' quadratics. Its tensors are never written to."""

    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """Of every parameter that is held."""
    treatments: dict[str, str] = field(default_factory=dict)
    held: tuple[TermGroup, ...] = ()
    history: tuple[tuple[str, int], ...] = ()
    """What was measured, and for how many tasks in a row."""
    frozen: tuple[str, ...] = ()
    """Parameters that a task used, and that were left out because they did not train."""
    shards: dict[str, Shard] = field(default_factory=dict)
    """If the model is sharded: `held`, and any `weights` below, are then this process's shards."""
    record: ModelRecord | None = None
    """For `merge`. Files of formats 1 and 2 may have none."""

    @property
    def tasks(self) -> int:
        return sum(count for _, count in self.history)

    @property
    def bytes(self) -> int:
        return sum(tensor.nbytes for held in self.held for tensor in held.tensors)

    def after(
        self,
        curvature: Curvature,
        weights: Mapping[str, Tensor],
        anchor_of: AnchorOf,
        *,
        decay: float,
        anchors: str,
        frozen: Iterable[str] = (),
    ) -> "State":
        """With one more task. Of `weights`, only shapes, dtypes and devices are read."""
        old = [held.decayed(decay) for held in self.held]
        new = [TermGroup((term.fitted(weights),), {}) for term in curvature.terms]
        if anchors == "latest":
            summed = [held.anchored(anchor_of) for held in _summed(old + new, _joined)]
        else:
            new = [held.anchored(anchor_of) for held in new]
            summed = _summed(old + new, lambda older, newer: older.plus(newer, weights))

        treatments = {**curvature.treatments, **self.treatments}
        treatments |= {name: curvature.treatments[name] for name in curvature.names}
        history = (*self.history, (curvature.summary, 1))
        if self.history and self.history[-1][0] == curvature.summary:
            history = (*self.history[:-1], (curvature.summary, self.history[-1][1] + 1))
        shapes = self._shapes(treatments, weights)
        unheld = tuple(n for n in dict.fromkeys((*self.frozen, *frozen)) if n not in shapes)
        return State(shapes, treatments, tuple(summed), history, unheld, self.shards)

    def _shapes(
        self, names: Iterable[str], weights: Mapping[str, Tensor]
    ) -> dict[str, tuple[int, ...]]:
        return {name: tuple((self.shards or weights)[name].shape) for name in names}

    def importance(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        total = {
            name: weights[name].new_zeros(weights[name].shape, dtype=wide_dtype(weights[name]))
            for name in self.shapes
        }
        for term in (term for held in self.held for term in held.terms):
            for name, values in term.diagonal().items():
                total[name] += values
        return total

    def without(self, names: Collection[str], *, anchors: str) -> "State":
        # Without its bias, a layer may equal one that other tasks held by its weight alone.
        left = filter(None, (held.without(names) for held in self.held))
        add = _joined if anchors == "latest" else lambda older, newer: older.plus(newer, None)
        return replace(
            self,
            shapes={name: shape for name, shape in self.shapes.items() if name not in names},
            treatments={n: words for n, words in self.treatments.items() if n not in names},
            held=tuple(_summed(left, add)),
        )

    def renamed(self, new_names: Mapping[str, str]) -> "State":
        return replace(
            self,
            shapes={new_names.get(name, name): shape for name, shape in self.shapes.items()},
            treatments={new_names.get(n, n): words for n, words in self.treatments.items()},
            held=tuple(held.renamed(new_names) for held in self.held),
            shards={new_names.get(n, n): self.shards[n] for n in self.shapes if self.shards},
            record=self.record and self.record.renamed(new_names),
        )

    def fitted(self, weights: Mapping[str, Tensor]) -> "State":
        """For weights that may have moved to another device or dtype, or grown."""
        return replace(
            self,
            shapes=self._shapes(self.shapes, weights),
            held=tuple(held.fitted(weights) for held in self.held),
        )


def _joined(older: TermGroup, newer: TermGroup) -> Sequence[TermGroup]:
    return (older.joined(newer),)


def _summed(
    everything: Iterable[TermGroup], add: Callable[[TermGroup, TermGroup], Sequence[TermGroup]]
) -> list[TermGroup]:
    alike: dict[tuple[str, tuple[str, ...]], list[TermGroup]] = {}
    for held in everything:
        older = alike.setdefault((held.structure.tag, held.names), [])
        older[-1:] = add(older[-1], held) if older else [held]
    return [held for group in alike.values() for held in group]
