"""Sharing old data out: some for the drift, and the rest for the curvature and for distillation."""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from limpet.distributed.processes import Processes
from limpet.errors import BadValueError

MOST_EXAMPLES = 4096
_HELD_OUT_SHARE = 4
_HELD_OUT_EXAMPLES = 1024
_HELD_OUT_TEXTS, _HELD_OUT_TOKENS = 64, 32_768


class Split(NamedTuple):
    """Lists of batches. `held_out` shares none with the others."""

    measured: list[Any]
    taught: list[Any]
    held_out: list[Any]


def drawn(items: Iterable[Any], seed: int, size: Callable[[Any], int]) -> list[Any]:
    """Examples or batches, drawn evenly from all and in random order, to `MOST_EXAMPLES`."""
    draws, kept, most = random.Random(seed), list[Any](), MOST_EXAMPLES
    for place, item in enumerate(items):
        if place == 0:
            most = max(_HELD_OUT_SHARE, MOST_EXAMPLES // max(1, size(item)))
        if place < most:
            kept.append(item)
        elif (slot := draws.randrange(place + 1)) < most:
            kept[slot] = item
    draws.shuffle(kept)
    return kept


def shared(draw: Callable[[], list[Any]], group: Any) -> Split:
    """Of the first process's batches, so that no process trains on what another sets aside."""
    processes = Processes(group)
    with processes.all_or_none():
        batches = processes.gather(draw() if processes.rank == 0 else [])[0]
    if len(batches) < 2:
        raise BadValueError(
            "Under `max_drift`, a part of the old data is set aside to measure the drift on, so it "
            f"must make two batches or more, but it made {len(batches)}. Give more examples, or "
            "smaller batches."
        )
    held_out = _enough(batches[: max(1, len(batches) // _HELD_OUT_SHARE)], 1)
    rest = list(batches[len(held_out) :])
    return Split(rest, _enough(rest, 4), held_out)


def examples_in(batch: Any) -> int:
    """The length of its first tensor, which will do for sharing out."""
    if isinstance(batch, Mapping | list | tuple) and len(batch):
        return examples_in(next(iter(batch.values() if isinstance(batch, Mapping) else batch)))
    return len(batch) if isinstance(batch, Tensor) and batch.ndim else 1


def _enough(batches: Sequence[Any], times: int) -> list[Any]:
    """The first few. Long texts make many predictions each, so fewer of them will do."""
    examples = tokens = 0
    for count, batch in enumerate(batches, start=1):
        examples += examples_in(batch)
        if isinstance(batch, Mapping) and isinstance(batch.get("input_ids"), Tensor):
            tokens += batch["input_ids"].numel()
        enough_text = examples >= _HELD_OUT_TEXTS * times and tokens >= _HELD_OUT_TOKENS * times
        if enough_text or examples >= _HELD_OUT_EXAMPLES * times:
            return list(batches[:count])
    return list(batches)
