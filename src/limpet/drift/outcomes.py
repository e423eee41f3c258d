"""The reference log-probabilities of a softmax, for only the predictions that count."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from limpet.drift.statistics import Divergences
from limpet.errors import MismatchError
from limpet.likelihoods.categorical import Softmax
from limpet.support.precision import widen

MOST_EXACT = 1024
LOG_ZERO = -1e4
SHOWN = 3
"""How many of the likeliest outcomes a report shows."""
# Outcomes kept of each prediction: more where an example makes few predictions.
_LEAST_KEPT, _KEPT_OF_AN_EXAMPLE = 64, 4096
_CPU_BLOCK, _ACCELERATOR_BLOCK = 2**19, 2**25

Reduce = Callable[[Tensor, slice], list[Tensor]]
"""From some predictions' logits, and which those are, to small tensors with a row for each."""


@dataclass(frozen=True)
class Rows:
    """The predictions of a softmax that count, in order. Their logits may come a part at a time."""

    counted: Tensor
    """(examples, positions), on the CPU."""
    targets: Tensor | None
    weights: Tensor | None
    reduce: Callable[[Reduce], list[Tensor]]

    @classmethod
    def of(cls, softmax: Softmax) -> Self:
        counted, labels = softmax.counted, softmax.labels
        logits = softmax.arrange(softmax.outputs).flatten(0, 1)
        return cls(
            counted.cpu(),
            None if labels is None else labels[counted],
            None if softmax.weights is None else softmax.weights[counted],
            partial(in_blocks, logits, counted=counted.flatten().cpu()),
        )


def in_blocks(
    logits: Tensor, reduce: Reduce, start: int = 0, counted: Tensor | None = None
) -> list[Tensor]:
    """Reduce a block at a time, which on a CPU fits the cache."""
    size = max(1, (_CPU_BLOCK if logits.is_cpu else _ACCELERATOR_BLOCK) // logits.shape[1])
    results = []
    for number, block in enumerate(logits.split(size)):
        if counted is not None and not (chosen := counted[number * size :][:size]).all():
            block = block[chosen.nonzero().flatten().to(block.device, non_blocking=True)]
        results.append(reduce(block, slice(start, start := start + len(block))))
    return [torch.cat(column) for column in zip(*results, strict=True)]


def kept_outcomes(counted: Tensor, classes: int) -> int:
    """Of each prediction: all of a narrow softmax, and else a power of two."""
    if classes <= MOST_EXACT:
        return classes
    share = _KEPT_OF_AN_EXAMPLE // max(int(counted.sum(1).max()), 1)
    return 1 << (min(max(share, _LEAST_KEPT), MOST_EXACT).bit_length() - 1)


@dataclass(frozen=True)
class Outcomes:
    """The likeliest outcomes and as many drawn from the rest, or all of a narrow softmax.

    Its values are which predictions count and then, for each of those, the outcomes (none if all
    are kept), their log-probabilities, the probability that a drawn outcome stands for, and the
    log-probability of the target if there is one.
    """

    values: list[Tensor]
    can_be_cut = True

    @classmethod
    def of(cls, rows: Rows, generator: torch.Generator | None = None, kept: int = 0) -> Self:
        """On the model's device. Without a generator, all outcomes are kept."""
        count = int(rows.counted.sum())
        starts = None
        if generator is not None:
            starts = 1 - torch.rand(
                count, 1, generator=generator, device="cpu", dtype=torch.float32
            )

        def reduce(logits: Tensor, which: slice) -> list[Tensor]:
            log_p = widen(logits).log_softmax(-1)
            if starts is None or log_p.shape[1] <= MOST_EXACT:
                columns = [log_p[:, :0].int(), log_p.clamp_min(LOG_ZERO), log_p[:, :0].clone()]
            else:
                columns = _drawn(log_p, kept // 2, starts[which].to(log_p, non_blocking=True))
            if rows.targets is not None:
                columns.append(log_p.gather(1, rows.targets[which, None]).clamp_min(LOG_ZERO))
            return columns

        return cls([rows.counted, *rows.reduce(reduce)])

    def cpu(self) -> Self:
        return type(self)([each.cpu() for each in self.values])

    def split(self) -> list[Self]:
        """One for each example."""
        sizes = self.counted.sum(1).tolist()
        columns = [self.counted.split(1), *(column.split(sizes) for column in self.values[1:])]
        return [type(self)(list(values)) for values in zip(*columns, strict=True)]

    @property
    def counted(self) -> Tensor:
        return self.values[0]

    @property
    def predictions(self) -> int:
        return len(self.values[2])

    @property
    def kept(self) -> int:
        return self.values[2].shape[1]

    def take(self, examples: slice) -> Self:
        counted, *columns = self.values
        start, stop = (int(counted[:end].sum()) for end in (examples.start, examples.stop))
        return type(self)([counted[examples], *(column[start:stop] for column in columns)])

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Padded on the right. Outcomes that are added to a narrower part have no probability."""
        if len(parts) == 1:
            return parts[0]
        length, kept = max(p.counted.shape[1] for p in parts), max(p.kept for p in parts)
        padded = []
        for part in parts:
            counted, outcomes, log_p, *rest = part.values
            if part.kept < kept:
                outcomes, log_p = (
                    F.pad(each.unflatten(1, (2, -1)), (0, (kept - part.kept) // 2), value=value)
                    for each, value in ((outcomes, 0), (log_p, -torch.inf))
                )
            counted = F.pad(counted, (0, length - counted.shape[1]))
            padded.append([counted, outcomes.flatten(1), log_p.flatten(1), *rest])
        return cls([torch.cat(column) for column in zip(*padded, strict=False)])

    def compare(self, rows: Rows, details: bool) -> Divergences:
        """The details are each prediction's `position` and `target`, whether its likeliest outcome
        `agrees`, its `loss_change`, the probability of its target, and its likeliest outcomes."""
        if not torch.equal(self.counted, rows.counted):
            raise MismatchError(
                f"The model's predictions had the shape {tuple(self.counted.shape)} and now have "
                f"{tuple(rows.counted.shape)}, or others of them count. If its examples depend on "
                "each other, pass `whole_batches=True`."
            )
        _, outcomes, then, share, *target = self.values
        is_whole = not outcomes.shape[1]
        classes = self.kept if is_whole else int(outcomes.max()) + 1 if len(outcomes) else 0

        def reduce(logits: Tensor, which: slice) -> list[Tensor]:
            if logits.shape[1] < classes:
                raise shrunk(logits.shape[1])
            log_q = widen(logits).log_softmax(-1)
            kept = outcomes[which].to(log_q.device, non_blocking=True).long()
            columns = [log_q[:, :classes] if is_whole else log_q.gather(1, kept)]
            if details:
                columns += log_q.topk(min(SHOWN, self.kept))
            if details and rows.targets is not None:
                columns.append(log_q.gather(1, rows.targets[which, None]))
            return columns

        now, *more = rows.reduce(reduce)
        then, share = (each.to(now, non_blocking=True) for each in (then, share))
        example, position = self.counted.nonzero().to(now.device, non_blocking=True).unbind(1)
        weight = now.new_ones(len(now)) if rows.weights is None else rows.weights.to(now)
        is_kept, half = then.isfinite(), self.kept if is_whole else self.kept // 2
        change = (now.clamp_min(LOG_ZERO) - then).where(is_kept, 0)
        masses = torch.cat([then[:, :half].exp(), share * is_kept[:, half:]], 1)
        masses = masses * weight[:, None]
        kl, change = -(masses * change).sum(1), change.detach()
        unseen = variance = None
        if not is_whole:
            unseen = -(masses * change.clamp_max(50).expm1()).sum(1)
            drawn, count = change[:, half:], is_kept[:, half:].sum(1, keepdim=True)
            centred = drawn - drawn.sum(1, keepdim=True) / count
            variance = ((masses[:, half:] * centred).square() * count / (count - 1)).sum(1)
        found = Divergences(len(self.counted), example, weight, kl, unseen, variance)
        if details:
            top, places = then[:, :half].topk(min(SHOWN, self.kept))
            top_then = places if is_whole else outcomes.to(now.device).long().gather(1, places)
            found.details.update(
                position=position,
                # The reference's likeliest outcome may be one of several that tie.
                agrees=(now.where(then == top[:, :1], LOG_ZERO).amax(1) == more[0][:, 0]),
                top_then=top_then,
                top_now=more[1],
                top_then_probability=top.exp(),
                top_now_probability=more[0].exp(),
            )
            if rows.targets is not None:
                found.details["target"] = rows.targets
            if rows.targets is not None and target:
                before, after = target[0].to(now)[:, 0], more[2][:, 0].clamp_min(LOG_ZERO)
                found.details.update(
                    loss_change=before - after, target_then=before.exp(), target_now=after.exp()
                )
        return found


def _drawn(log_p: Tensor, half: int, start: Tensor) -> list[Tensor]:
    """Systematic sampling: each outcome's expected share of the draws is its probability."""
    leading = log_p.topk(half).indices
    cumulative = log_p.exp().scatter_(1, leading, 0).cumsum_(1)
    share = cumulative[:, -1:] / half
    places = (start + torch.arange(half, device=start.device)) * share
    drawn = torch.searchsorted(cumulative, places.minimum(cumulative[:, -1:]))
    outcomes = torch.cat([leading, drawn.clamp_max_(log_p.shape[1] - 1)], 1)
    return [outcomes.int(), log_p.gather(1, outcomes).clamp_min(LOG_ZERO), share]


def shrunk(classes: int) -> MismatchError:
    return MismatchError(
        f"The model now has {classes:,} classes or tokens, and lacks some that the reference model "
        "predicted, so the divergence is infinite. Shrink the model before measuring starts."
    )
