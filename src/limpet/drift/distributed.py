"""A drift on a sharded model, whose processes must run in step and share one checkpoint."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from limpet.distributed.processes import Processes
from limpet.drift.micro_batches import MicroBatch

Encoded = tuple[list[dict[str, Any]], Mapping[str, Any]]
"""As `micro_batches.encode` gives it."""


def padding(chosen: Sequence[MicroBatch], processes: Processes) -> list[MicroBatch]:
    """Micro-batches to run and discard, so that all processes make as many passes as FSDP needs."""
    counts = processes.gather(len(chosen))
    spare = [part.take(0, 1) for part in chosen[:1]]
    if 0 in counts:
        spare = spare + [part for each in processes.gather(spare) for part in each]
    return spare[:1] * (max(counts) - len(chosen))


def joined(
    own: Encoded, position: tuple[int, int], processes: Processes
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A header and tensors for all processes' micro-batches, or for one's if they are the same."""
    parts = processes.gather((own, position))
    if all(_same(part, parts[0][0]) and place == parts[0][1] for part, place in parts[1:]):
        parts = parts[:1]
    outlines: list[dict[str, Any]] = []
    values: dict[str, Tensor] = {}
    for (more, tensors), _ in parts:
        values |= _renumbered(tensors, {i: len(outlines) + i for i in range(len(more))})
        outlines += more
    shares = [{"pieces": len(more), "next": place} for (more, _), place in parts]
    header = {"pieces": outlines, "next": parts[0][1] if len(parts) == 1 else (0, 0)}
    return header | ({"shares": shares} if len(shares) > 1 else {}), values


def own_share(
    header: Mapping[str, Any], state: Mapping[str, Any], processes: Processes
) -> tuple[Encoded, Sequence[int]]:
    """What this process had, and where it was. With another number of processes, an even share."""
    outlines, shares, rank = header["pieces"], header.get("shares"), processes.rank
    if shares is None or processes.size == 1:
        return (outlines, state), header["next"]
    places, position = range(rank, len(outlines), processes.size), [0, 0]
    if len(shares) == processes.size:
        start = sum(share["pieces"] for share in shares[:rank])
        places, position = range(start, start + shares[rank]["pieces"]), shares[rank]["next"]
    values = _renumbered(state, {place: new for new, place in enumerate(places)})
    return ([outlines[place] for place in places], values), position


def _renumbered(values: Mapping[str, Any], numbers: Mapping[int, int]) -> dict[str, Any]:
    new = {str(old): number for old, number in numbers.items()}
    keys = ((key, *key.split(".", 1)) for key in values)
    return {f"{new[place]}.{rest}": values[key] for key, place, rest in keys if place in new}


def _same(first: Encoded, second: Encoded) -> bool:
    return (json.dumps(first[0]), list(first[1])) == (
        json.dumps(second[0]),
        list(second[1]),
    ) and all(
        values.to_dense().equal(second[1][key].to_dense()) for key, values in first[1].items()
    )
