"""What a checkpoint says about a `DriftLimit`'s kinds. It holds none of the user's examples."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import count, takewhile
from typing import Any, NamedTuple

from torch import Tensor, nn

from limpet.data.batches import Batch
from limpet.errors import MismatchError
from limpet.limit.anchor import Anchor, Checksums, checksums
from limpet.limit.keep import Keep, as_kinds
from limpet.limit.kind import Kind
from limpet.limit.sampling import Split
from limpet.support import headers

_OWNER = "DriftLimit"
_GIVE_AGAIN = (
    "A checkpoint holds none of your examples, so give the same ones again before resuming: by "
    "`keep=`, or by repeating `consolidate`."
)
_OF_RELEASE = (
    " The run began under limpet 0.2: if it kept the model's own text, consolidate `own_text` of "
    "the model that it began as."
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
                "private": not _is_stored(kind),
                "max_drift": kind.keep.max_drift,
                "reference": kind.keep.reference,
                "digest": kind.keep.digest,
                "anchor": None if kind.anchor is None else anchors.index(kind.anchor),
            }
        )
        state |= headers.nested(f"kind/{number}", kind.budget.state_dict(drifts=False))
        if _is_stored(kind):
            for role in ("train", "held_out"):
                for place, batch in enumerate(getattr(kind.split, role)):
                    copy = {key: values.clone() for key, values in batch.items()}
                    state |= headers.nested(f"{role}/{number}/{place}", copy)
    return state | headers.header(_OWNER, {"kinds": entries, "weights": checksums(model)})


def _is_stored(kind: Kind) -> bool:
    """Whether its examples may be, and a file can hold all that is needed to read them."""
    keep, split = kind.keep, kind.split
    if split is None or keep.private or keep.forward or keep.likelihood or keep.whole_batches:
        return False
    return all(
        isinstance(batch, Mapping) and all(isinstance(each, Tensor) for each in batch.values())
        for batch in (*split.train, *split.held_out)
    )


def decode(
    model: nn.Module,
    state: Mapping[str, Any],
    given: Mapping[str, Kind],
    changes: Mapping[str, Keep | None],
    reference: str | None,
) -> tuple[dict[str, StoredKind], Checksums]:
    """The stored kinds with the examples of the given ones, and the checkpoint's weights' sums."""
    with headers.reading(_OWNER, state) as values:
        entries = {entry["name"]: (place, entry) for place, entry in enumerate(values["kinds"])}
        if unnamed := next((each for each in entries.values() if not each[1]["digest"]), None):
            # It came from a checkpoint of limpet 0.2, which did not say what its examples were.
            later = {name: each for name, each in entries.items() if each is not unnamed}
            names = [name for name in given if name not in later] or [unnamed[1]["name"]]
            entries = dict.fromkeys(names, unnamed) | later
        for name, change in changes.items():
            if name in entries and not entries[name][1]["private"] and name not in given:
                if change is None:
                    del entries[name]
                else:
                    entries[name][1]["max_drift"] = change.max_drift
        if added := [name for name in (*given, *as_kinds(changes)) if name not in entries]:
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
            asked = given[name].keep.reference if name in given else reference
            require_reference(f"the kind {name!r}", entry["reference"], asked)
            budget = headers.part(f"kind/{place}", state)
            stored[name] = StoredKind(keep, split, anchors[number], budget)
        return stored, {name: tuple(sums) for name, sums in values["weights"].items()}


def require_reference(what: str, stored: str, asked: str | None) -> None:
    if asked not in (None, stored):
        raise MismatchError(
            f'The checkpoint\'s run kept {what} with `reference="{stored}"`, and this one has '
            f'"{asked}". Resume with the same, or start a new run from the checkpoint\'s weights.'
        )


def _examples(
    name: str, entry: Mapping[str, Any], given: Kind | None, state: Mapping[str, Any], place: int
) -> tuple[Keep, Split]:
    if not entry["private"] and (given is None or not given.keep.private):
        keep = Keep(max_drift=entry["max_drift"], private=False) if given is None else given.keep
        train, held_out = (_batches(f"{role}/{place}", state) for role in ("train", "held_out"))
        if not (train and held_out):
            raise KeyError(f"train/{place}")
        keep = replace(keep, reference=entry["reference"], digest=entry["digest"])
        return keep, Split(train, held_out, entry["digest"])
    if given is None or given.split is None:
        advice = _GIVE_AGAIN + ("" if entry["digest"] else _OF_RELEASE)
        raise MismatchError(f"The checkpoint's run kept the kind {name!r}. {advice}")
    if entry["digest"] not in (None, given.split.digest):
        raise MismatchError(
            f"The examples of the kind {name!r} are not those of the checkpoint. {_GIVE_AGAIN}"
        )
    return given.keep, given.split


def _batches(prefix: str, state: Mapping[str, Any]) -> list[Batch]:
    part = headers.part(prefix, state)
    return list(takewhile(bool, (headers.part(str(place), part) for place in count())))
