"""The header that all formats share."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from limpet.errors import LimpetError, MismatchError, NewerFormatError, UnreadableError
from limpet.penalty.formats import format1, format2
from limpet.penalty.formats.reading import Reader
from limpet.penalty.held import TermGroup
from limpet.penalty.state import State
from limpet.weights.record import ModelRecord

HEADER_KEY = "limpet"
_DECODERS = {1: format1.decode, 2: format2.decode}
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, RuntimeError, OverflowError)


@dataclass(frozen=True)
class Saved:
    state: State
    settings: dict[str, Any]
    """Those that the curvature's values depend on."""


def encode(saved: Saved, notes: dict[str, Any]) -> dict[str, Any]:
    """In format 2. The notes are for people, and are never read."""
    state = saved.state
    entries, tensors = format2.encode(state.held)
    header = {
        "format": 2,
        "settings": saved.settings,
        "notes": notes,
        "history": state.history,
        "parameters": {
            name: {"shape": shape, "treatment": state.treatments[name]}
            for name, shape in state.shapes.items()
        },
        **({"frozen": state.frozen} if state.frozen else {}),
    }
    if (record := state.record) is not None:
        header["record"] = vars(record) | {"statistics": list(record.statistics)}
        tensors |= {f"statistics/{name}": each for name, each in record.statistics.items()}
    return {HEADER_KEY: json.dumps(header | entries)} | tensors


def decode(encoded: Any, source: str, settings: dict[str, Any] | None = None) -> Saved:
    """A validated state, which must have been made with `settings` if those are given.

    `source` begins each message, as in "The file x".
    """
    if not isinstance(encoded, Mapping) or HEADER_KEY not in encoded:
        raise UnreadableError(
            f"{source} is not a limpet penalty. Pass what `penalty.save` or `penalty.state_dict` "
            "produced."
        )
    reader = Reader(encoded, source)
    try:
        header = json.loads(encoded[HEADER_KEY])
        _check_format(header["format"], reader)
        if settings is not None:
            _check_settings(header["settings"], settings, source)
        saved = Saved(_read_state(header, reader), dict(header["settings"]))
    except LimpetError:
        raise
    except _MALFORMED as error:
        raise reader.damaged(
            "its header is incomplete, or describes a newer version of a structure "
            f"({type(error).__name__}: {error})"
        ) from error
    if reader.unread:
        raise reader.damaged(f"it has unexpected tensors, such as {next(iter(reader.unread))!r}")
    return saved


def _check_format(number: Any, reader: Reader) -> None:
    if number > max(_DECODERS):
        raise NewerFormatError(
            f"{reader.source} has format {number}, newer than this limpet's {max(_DECODERS)}. "
            "Upgrade limpet."
        )
    reader.require(number in _DECODERS, f"there is no format {number!r}")


def _check_settings(stored: dict[str, Any], settings: dict[str, Any], source: str) -> None:
    for key in settings | stored:
        if stored.get(key) != settings.get(key):
            raise MismatchError(
                f"{source} was made with {key}={stored.get(key)!r}, but this penalty has "
                f"{key}={settings.get(key)!r}, which changes what the stored curvature means. "
                f"Create the penalty with the stored settings: {stored}."
            )


def _read_state(header: dict[str, Any], reader: Reader) -> State:
    shapes = {name: tuple(entry["shape"]) for name, entry in header["parameters"].items()}
    treatments = {name: str(entry["treatment"]) for name, entry in header["parameters"].items()}
    history = tuple((str(summary), count) for summary, count in header["history"])
    counts = [*(size + 1 for shape in shapes.values() for size in shape), *(n for _, n in history)]
    are_positive = all(type(count) is int and count > 0 for count in counts)
    reader.require(are_positive, "a size or a count is not a positive integer")
    reader.require(history or not shapes, "it holds parameters but no task")
    everything = tuple(_DECODERS[header["format"]](header, shapes, reader))
    for held in everything:
        _check(held, reader)
    frozen = tuple(map(str, header.get("frozen", ())))
    record = _read_record(header["record"], reader) if "record" in header else None
    return State(shapes, treatments, everything, history, frozen, record=record)


def _read_record(entry: dict[str, Any], reader: Reader) -> ModelRecord:
    return ModelRecord(
        {name: reader.take(f"statistics/{name}") for name in entry["statistics"]},
        {name: list(map(str, names)) for name, names in entry["tied"].items()},
        {name: [int(first), int(second)] for name, (first, second) in entry["checksums"].items()},
    )


def _check(held: TermGroup, reader: Reader) -> None:
    negative = held.offset is not None and held.offset < 0
    reader.require(not negative, f"the curvature of {held.names[0]!r} is negative")
    try:
        for term in held.terms:
            term.check()
    except ValueError as error:
        raise reader.damaged(error) from error
