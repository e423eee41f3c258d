"""What a checkpoint says about a `DriftLimit`'s kinds. It holds none of the user's examples."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import count, takewhile
from typing import Any, NamedTuple

from torch import nn

from limpet.data.batches import Batch
from limpet.errors import MismatchError
from limpet.limit.anchor import Anchor, Checksums, checksums
from limpet.limit.keep import Keep
from limpet.limit.kind import Kind
from limpet.limit.sampling import Split
from limpet.support import headers

_OWNER = "DriftLimit"
_GIVE_AGAIN = (
    "A checkpoint holds none of your examples, so give the same ones again before resuming: by "
    "`keep=`, or by repeating `consolidate`."
)


class StoredKind(NamedTuple):
    keep: Keep
    split: Split
    anchor: Anchor
    budget: Mapping[str, Any]


def encode(model: nn.Module, kinds: Mapping[str, Kind]) -> dict[str, Any]:
    anchors = list({kind.anchor: None for kind in kinds.values() if kind.anchor is not None})
    state: dict[str, Any] = {}
    for number, anchor in enumerate(anchors):
        state |= headers.nested(f"anchor/{number}", anchor.whole())
    entries = []
    for number, (name, kind) in enumerate(kinds.items()):
        entries.append(
            {
                "name": name,
                "private": kind.keep.private,
                "max_drift": kind.keep.max_drift,
                "reference": kind.keep.reference,
                "digest": kind.keep.digest,
                "anchor": None if kind.anchor is None else anchors.index(kind.anchor),
            }
        )
        state |= headers.nested(f"kind/{number}", kind.budget.state_dict(drifts=False))
        if kind.split is not None and not kind.keep.private:
            for role in ("train", "held_out"):
                for place, batch in enumerate(getattr(kind.split, role)):
                    copy = {key: values.clone() for key, values in batch.items()}
                    state |= headers.nested(f"{role}/{number}/{place}", copy)
    return state | headers.header(_OWNER, {"kinds": entries, "weights": checksums(model)})


def private_kinds(state: Mapping[str, Any]) -> list[str]:
    with headers.reading(_OWNER, state) as values:
        return [entry["name"] for entry in values["kinds"] if entry["private"]]


def decode(
    model: nn.Module, state: Mapping[str, Any], given: Mapping[str, Kind]
) -> tuple[dict[str, StoredKind], Checksums]:
    """The stored kinds with the examples of the given ones, and the checkpoint's weights' sums."""
    with headers.reading(_OWNER, state) as values:
        entries = {entry["name"]: (place, entry) for place, entry in enumerate(values["kinds"])}
        if unnamed := next((each for each in entries.values() if not each[1]["digest"]), None):
            # It came from a checkpoint of limpet 0.2, which did not say what its examples were.
            entries = dict.fromkeys(given or entries, unnamed)
        if added := [name for name in given if name not in entries]:
            raise MismatchError(
                f"The checkpoint's run did not keep the kind {added[0]!r}. Resume with the kinds "
                f"that it had, {list(entries)}, or start a new run from its weights."
            )
        anchors: dict[int, Anchor] = {}
        stored = {}
        for name, (place, entry) in entries.items():
            if (number := entry["anchor"]) is None:
                raise MismatchError(
                    "This run was resumed from a checkpoint of limpet 0.2 without the model that "
                    "it began as, which is now needed. Resume from that older checkpoint."
                )
            if number not in anchors:
                anchors[number] = Anchor(model, headers.part(f"anchor/{number}", state))
            keep, split = _examples(name, entry, given.get(name), state, place)
            budget = headers.part(f"kind/{place}", state)
            stored[name] = StoredKind(keep, split, anchors[number], budget)
        return stored, {name: tuple(sums) for name, sums in values["weights"].items()}


def _examples(
    name: str, entry: Mapping[str, Any], given: Kind | None, state: Mapping[str, Any], place: int
) -> tuple[Keep, Split]:
    if not entry["private"]:
        keep = Keep(max_drift=entry["max_drift"], private=False) if given is None else given.keep
        train, held_out = (_batches(f"{role}/{place}", state) for role in ("train", "held_out"))
        if not (train and held_out):
            raise KeyError(f"train/{place}")
        keep = replace(keep, reference=entry["reference"], digest=entry["digest"])
        return keep, Split(train, held_out, entry["digest"])
    if given is None or given.split is None:
        raise MismatchError(f"The checkpoint's run kept the kind {name!r}. {_GIVE_AGAIN}")
    if entry["digest"] not in (None, given.split.digest):
        raise MismatchError(
            f"The examples of the kind {name!r} are not those of the checkpoint. {_GIVE_AGAIN}"
        )
    return replace(given.keep, reference=entry["reference"]), given.split


def _batches(prefix: str, state: Mapping[str, Any]) -> list[Batch]:
    part = headers.part(prefix, state)
    return list(takewhile(bool, (headers.part(str(place), part) for place in count())))
