"""Format 2: terms of any structure under their tags, and anchors that may omit their base."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

from torch import Tensor

from limpet.errors import UnreadableError
from limpet.penalty.formats.reading import Reader, Shapes
from limpet.penalty.held import TermGroup
from limpet.support.headers import nested
from limpet.terms.base import TAGS, Term
from limpet.weights.anchors import Anchor, PastAdapter
from limpet.weights.fingerprints import Fingerprint

Encoded = tuple[dict[str, Any], dict[str, Tensor]]
"""Entries of the header, and tensors."""


def encode(everything: Sequence[TermGroup]) -> Encoded:
    records, tensors = [], dict[str, Tensor]()
    for index, held in enumerate(everything):
        terms, anchors, own = [], {}, dict[str, Tensor]()
        for number, term in enumerate(held.terms):
            values, parts = term.encode()
            terms.append({"values": values, "tensors": list(parts)})
            own |= nested(f"term/{number}", parts)
        for name in held.names:
            anchors[name], parts = _encode_anchor(held.anchors[name])
            own |= nested(f"anchor/{name}", parts)
        if held.offset is not None:
            own["offset"] = held.offset
        records.append({"tag": held.structure.tag, "terms": terms, "anchors": anchors})
        tensors |= nested(f"held/{index}", own)
    return {"held": records}, tensors


def _encode_anchor(anchor: Anchor) -> Encoded:
    tensors = {} if anchor.values is None else {"values": anchor.values}
    if anchor.base is not None:
        tensors["fingerprint"] = anchor.base.rows
    for number, past in enumerate(anchor.adapters):
        tensors |= nested(f"adapter/{number}", {"up": past.up, "down": past.down})
    record = {
        "values": anchor.values is not None,
        "rounding": anchor.base and anchor.base.rounding,
        "adapters": [
            {"names": past.names, "scale": past.scale, "transposed": past.transposed}
            for past in anchor.adapters
        ],
    }
    return record, tensors


def decode(header: dict[str, Any], shapes: Shapes, reader: Reader) -> Iterator[TermGroup]:
    for index, record in enumerate(header["held"]):
        prefix, structure = f"held/{index}", _structure(record["tag"], reader.source)
        own = {name: shapes[name] for name in record["anchors"]}
        terms = tuple(
            structure.decode(
                dict(own),
                entry["values"],
                {key: reader.take(f"{prefix}/term/{number}/{key}") for key in entry["tensors"]},
            )
            for number, entry in enumerate(record["terms"])
        )
        reader.require(terms and own, f"{prefix!r} is empty")
        anchors = {
            name: _anchor(entry, own[name], reader, f"{prefix}/anchor/{name}")
            for name, entry in record["anchors"].items()
        }
        offset = reader.take(f"{prefix}/offset", ()) if structure.elementwise else None
        yield TermGroup(terms, anchors, offset)


def _structure(tag: str, source: str) -> type[Term]:
    if tag not in TAGS:
        raise UnreadableError(
            f"{source} holds terms with the tag {tag!r}, and no such structure is defined. Import "
            "the module that defines it first: a file never causes an import."
        )
    return TAGS[tag]


def _anchor(record: dict[str, Any], shape: tuple[int, ...], reader: Reader, prefix: str) -> Anchor:
    values = reader.take(f"{prefix}/values", shape) if record["values"] else None
    base = None
    if values is None or record["rounding"] is not None:
        reader.require(
            0 < record["rounding"] < 1, f"the rounding of {prefix!r} is not between 0 and 1"
        )
        base = Fingerprint(reader.take(f"{prefix}/fingerprint", shape[:1]), record["rounding"])
    adapters = []
    for number, entry in enumerate(record["adapters"]):
        up, down = (reader.take(f"{prefix}/adapter/{number}/{part}") for part in ("up", "down"))
        (up_name, down_name), scale = map(str, entry["names"]), float(entry["scale"])
        past = PastAdapter((up_name, down_name), up, down, scale, bool(entry["transposed"]))
        left, right = past.matrices(up)
        fits = (*left.shape, right.shape[1]) == (shape[0], len(right), prod(shape[1:]))
        reader.require(fits and left.isfinite().all(), f"an adapter of {prefix!r} does not fit")
        adapters.append(past)
    return Anchor(values, tuple(adapters), base)
