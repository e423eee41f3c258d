"""Format 1: diagonals and dense Kronecker factors, with every anchor whole."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from limpet.penalty.formats.reading import Encoded, Reader, Shapes
from limpet.penalty.held import Held
from limpet.terms import Diagonal, Kronecker
from limpet.terms.layers import Block, layer_matrix, split_matrix
from limpet.weights.anchors import Anchor


def encode(everything: Sequence[Held], settings: dict[str, Any]) -> Encoded | None:
    """None if there is something that this format cannot say."""
    diagonals, layers, tensors = [], list[list[dict[str, Any]]](), dict[str, Tensor]()
    for (structure, names), alike in groupby(everything, lambda held: (held.structure, held.names)):
        group = list(alike)
        terms: list[Any] = [term for held in group for term in held.terms]
        anchors = [_whole(held) for held in group]
        if any(len(whole) < len(names) for whole in anchors):
            return None
        if structure is Diagonal and len(terms) == 1 and group[0].offset is not None:
            diagonals.append(names[0])
            prefix = f"diagonal/{names[0]}"
            own = {"curvature": terms[0].curvature, "anchor": anchors[0][names[0]]}
            own["offset"] = group[0].offset
        elif structure is Kronecker and _one_layer(terms, bool(settings.get("merge"))):
            last, prefix = terms[-1], f"layer/{len(layers)}"
            layers.append([asdict(block) for block in last.blocks])
            own = {
                "output_factors": _stack([term.output_factor for term in terms]),
                "input_factors": _stack([term.input_factor for term in terms]),
                "anchors": _stack([layer_matrix(last.blocks, a, last.groups) for a in anchors]),
                "input_sum": last.input_sum,
            }
        else:
            return None
        tensors |= {f"{prefix}/{part}": tensor for part, tensor in own.items()}
    return {"diagonals": diagonals, "layers": layers}, tensors


def _whole(held: Held) -> dict[str, Tensor]:
    return {
        name: anchor.values
        for name, anchor in held.anchors.items()
        if anchor.values is not None and anchor.copied and not anchor.adapters
    }


def _one_layer(terms: Sequence[Kronecker], merges: bool) -> bool:
    last = terms[-1]
    return all(
        (term.blocks, term.groups, term.merges) == (last.blocks, last.groups, merges)
        and term.keeps_sum == (term is last)
        for term in terms
    )


def _stack(tensors: list[Tensor]) -> Tensor:
    return tensors[0][None] if len(tensors) == 1 else torch.stack(tensors)


def decode(header: dict[str, Any], shapes: Shapes, reader: Reader) -> Iterator[Held]:
    for name in header["diagonals"]:
        curvature = reader.take(f"diagonal/{name}/curvature", shapes[name])
        anchor = Anchor(reader.take(f"diagonal/{name}/anchor", shapes[name]))
        offset = reader.take(f"diagonal/{name}/offset", ())
        yield Held((Diagonal.of(name, curvature),), {name: anchor}, offset)
    for index, entries in enumerate(header["layers"]):
        blocks = tuple(Block(e["name"], shapes[e["name"]], e["transposed"]) for e in entries)
        yield from _layer(blocks, header["settings"], reader, f"layer/{index}")


def _layer(
    blocks: tuple[Block, ...], settings: dict[str, Any], reader: Reader, prefix: str
) -> list[Held]:
    count, groups, outputs = reader.unread[f"{prefix}/output_factors"].shape[:3]
    inputs = sum(block.columns for block in blocks)
    fits = all(
        block.outputs_first[0] == groups * outputs
        and block.transposed in (False, len(block.shape) == 2)
        for block in blocks
    )
    reader.require(fits and count, f"the factors of {blocks[0].name!r} do not fit its shape")
    each = settings["anchors"] == "each"
    output_factors = reader.take(f"{prefix}/output_factors", (count, groups, outputs, outputs))
    input_factors = reader.take(f"{prefix}/input_factors", (count, groups, inputs, inputs))
    matrices = reader.take(f"{prefix}/anchors", (count if each else 1, groups, outputs, inputs))
    input_sum = reader.take(f"{prefix}/input_sum", (groups, inputs, inputs))
    terms = tuple(
        Kronecker(
            {block.name: block.shape for block in blocks},
            output_factors[index],
            input_factors[index],
            transposed=bool(blocks[0].transposed),
            merges=bool(settings.get("merge")),
            input_sum=input_sum if index == count - 1 else None,
            keeps_sum=index == count - 1,
        )
        for index in range(count)
    )
    return [
        Held(
            terms[index : index + 1] if each else terms,
            {name: Anchor(part.clone()) for name, part in split_matrix(blocks, matrix).items()},
        )
        for index, matrix in enumerate(matrices)
    ]
