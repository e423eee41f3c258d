"""Migration from format 1, which has diagonals and dense Kronecker factors. Nothing writes it."""

from collections.abc import Iterator
from typing import Any

from limpet.penalty.formats.reading import Reader, Shapes
from limpet.penalty.held import TermGroup
from limpet.terms import Diagonal, Kronecker
from limpet.terms.layers import Block, Blocks, split_matrix
from limpet.weights.anchors import Anchor


def decode(header: dict[str, Any], shapes: Shapes, reader: Reader) -> Iterator[TermGroup]:
    for name in header["diagonals"]:
        curvature = reader.take(f"diagonal/{name}/curvature", shapes[name])
        anchor = Anchor(reader.take(f"diagonal/{name}/anchor", shapes[name]))
        offset = reader.take(f"diagonal/{name}/offset", ())
        yield TermGroup((Diagonal.of(name, curvature),), {name: anchor}, offset)
    for index, entries in enumerate(header["layers"]):
        blocks = tuple(Block(e["name"], shapes[e["name"]], e["transposed"]) for e in entries)
        yield from _layer(blocks, header["settings"], reader, f"layer/{index}")


def _layer(
    blocks: Blocks, settings: dict[str, Any], reader: Reader, prefix: str
) -> list[TermGroup]:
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
        TermGroup(
            terms[index : index + 1] if each else terms,
            {name: Anchor(part.clone()) for name, part in split_matrix(blocks, matrix).items()},
        )
        for index, matrix in enumerate(matrices)
    ]
