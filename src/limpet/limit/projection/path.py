"""The path from the tuned weights to the base's that keeps most of the new task."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn
from tqdm import tqdm

from limpet.distributed.fsdp import processes_of
from limpet.limit.keep import Keep
from limpet.limit.projection.changes import Change, find_changes
from limpet.limit.projection.moments import Moments
from limpet.limit.projection.positions import POSITIONS, packed, weighted
from limpet.limit.projection.sweep import plan
from limpet.support.precision import widen

KNOTS = (0.0, 0.2, 0.5, 0.7, 0.85, 0.95, 1.0)
"""The fractions that are solved for. Between them the weights are interpolated."""
LEAST_BYTES, SHARE_OF_MODEL = 2**29, 0.25
"""The moments that are held at once take the larger of these."""


class Projection:
    """Moves the weights back towards their origins, first where that spares the new task.

    With N and O the second moments of a layer's inputs on the new and on the old examples, a
    fraction f and λ = f / (1 - f), the layer's change Δ becomes

        argmin over Δ' of tr[(Δ' - Δ) N (Δ' - Δ)ᵀ] + λ tr[Δ' O Δ'ᵀ]  =  Δ N (N + λ O)⁻¹

    Of LoRA, Δ is the lower factor, so the rank stays. A change that multiplies no single layer's
    inputs, such as that of a bias, a norm or an embedding, becomes (1 - f) Δ, as if N were O. It
    takes forward passes alone. If the model is sharded, every process makes every call, with the
    same examples.

    Args:
        model: With the tuned weights, which are copied to the CPU.
        origins: From `adapter_origins` or `base_origins`.
        new: Batches of the new task, or of several that weigh alike. Only the first few are read.
        old: Those of each kind.
        weights: Each kind's part in O. By default, the inverse of its `max_drift`.
        positions: Tokens to read of each task, and of the kinds by weight. By default, 2,048 each.

    Reference: Jin et al., "Dataless knowledge fusion by merging weights of language models",
    2023, whose closed form this is, for a model and its own base.
    """

    def __init__(
        self,
        model: nn.Module,
        origins: Iterable[tuple[Tensor, Tensor]],
        new: Keep | Sequence[Keep],
        old: Mapping[str, Keep],
        *,
        weights: Mapping[str, float] | None = None,
        positions: int | None = None,
    ) -> None:
        self._model = model
        self.changes = find_changes(model, origins)
        weights = weights or {name: 1 / (kind.max_drift or 1.0) for name, kind in old.items()}
        tasks, self._new, self._old = [new] if isinstance(new, Keep) else new, [], []
        for task in tasks:
            self._new += weighted(model, task, 1 / len(tasks), positions or POSITIONS)
        for name, kind in old.items():
            share = weights[name] / sum(weights.values())
            self._old += weighted(model, kind, share, positions * share if positions else POSITIONS)
        self._new, self._old = packed(model, self._new), packed(model, self._old)
        processes = processes_of(model)
        size = sum(p.numel() * p.itemsize for p in model.parameters()) / processes.size
        self._budget = max(LEAST_BYTES, int(SHARE_OF_MODEL * size))
        self._bytes = max(processes.gather(sum(change.tuned.nbytes for change in self.changes)))
        self._known = {
            0.0: [change.tuned for change in self.changes],
            1.0: [change.origin for change in self.changes],
        }

    @torch.inference_mode(False)
    @torch.no_grad()
    def move_to(self, fraction: float) -> None:
        """Set the weights. At 0 they are the tuned ones bit for bit, and at 1 their origins."""
        place = bisect_left(KNOTS, fraction)
        low, high = KNOTS[place - (KNOTS[place] != fraction)], KNOTS[place]
        if not {low, high} <= self._known.keys():
            self._solve({low, high})
        ends = zip(self.changes, self._known[low], self._known[high], strict=True)
        for change, start, end in ends:
            if low != high:
                start = widen(start.to(change.weight.device))
                end = start.lerp(end.to(start), (fraction - low) / (high - low))
            change.weight.copy_(end)

    def _solve(self, wanted: set[float]) -> None:
        """One sweep serves all knots if their weights fit the budget, as an adapter's do."""
        if self._bytes * len(KNOTS) <= self._budget:
            wanted = set(KNOTS)
        self._known = {f: v for f, v in self._known.items() if f in wanted | {0.0, 1.0}}
        fractions = sorted(wanted - self._known.keys())
        matrices = {change.layer: change for change in self.changes if change.layer is not None}
        solved: dict[Change, list[Tensor]] = {}
        groups = plan(self._model, list(matrices), self._new + self._old, self._budget)
        for group in tqdm(
            groups if matrices else [], "limpet: projecting", disable=None, delay=2, leave=False
        ):
            moments = [Moments() for _ in group.inputs]
            for fraction, batches in ((1.0, self._old), (0.0, self._new)):
                self.move_to(fraction)
                group.gather(self._model, batches, moments, new=fraction == 0)
            for layers in group.inputs:
                solved |= _projected([matrices[each] for each in layers], moments.pop(0), fractions)
        for place, fraction in enumerate(fractions):
            self._known[fraction] = [
                solved[change][place] if change in solved else _scaled(change, fraction)
                for change in self.changes
            ]


def _projected(
    changes: Sequence[Change], moments: Moments, fractions: Sequence[float]
) -> dict[Change, list[Tensor]]:
    """Layers that share an input share one solve."""
    matrices = [change.matrix(change.weight.device) for change in changes]
    solved = moments.project(torch.cat(matrices), fractions)
    parts = zip(*(each.split([*map(len, matrices)]) for each in solved), strict=True)
    return {c: [*map(c.weights_for, each)] for c, each in zip(changes, parts, strict=True)}


def _scaled(change: Change, fraction: float) -> Tensor:
    tuned = widen(change.tuned)
    return tuned.lerp(change.origin.to(tuned), fraction).to(change.tuned)
