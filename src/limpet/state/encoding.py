"""A penalty's state as a JSON header and named tensors. docs/formats.md describes format 1."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from limpet.state.diagonal import HeldDiagonal
from limpet.state.kronecker import HeldLayer
from limpet.state.memory import Memory, tensors_of
from limpet.terms.curvature import Block, all_finite

FORMAT = 1
HEADER_KEY = "limpet"


class UnreadableState(ValueError):
    """Says what is wrong with a state, as a clause that follows its name."""


def encode(memory: Memory, settings: dict[str, Any], notes: dict[str, Any]) -> dict[str, Any]:
    """`settings` must match on loading; `notes` are for people."""
    header = {
        "format": FORMAT,
        "settings": settings,
        "notes": notes,
        "history": memory.history,
        "parameters": {
            name: {"shape": shape, "treatment": memory.treatments[name]}
            for name, shape in memory.shapes.items()
        },
        "diagonals": list(memory.diagonals),
        "layers": [[asdict(block) for block in layer.blocks] for layer in memory.layers],
    }
    parts: dict[str, HeldDiagonal | HeldLayer] = {
        **{f"diagonal/{name}": held for name, held in memory.diagonals.items()},
        **{f"layer/{index}": held for index, held in enumerate(memory.layers)},
    }
    return {HEADER_KEY: json.dumps(header)} | {
        f"{prefix}/{part}": tensor
        for prefix, held in parts.items()
        for part, tensor in tensors_of(held).items()
    }


def decode(state: Mapping[str, Any], settings: dict[str, Any]) -> Memory:
    """The memory in a state, which must be whole, sound and made with the same settings."""
    if not isinstance(state, Mapping) or HEADER_KEY not in state:
        raise UnreadableState(
            "is not a limpet penalty. Pass what `penalty.save` or `penalty.state_dict` produced."
        )
    try:
        header = json.loads(state[HEADER_KEY])
        _check_header(header, settings)
        unread = {key: value for key, value in state.items() if key != HEADER_KEY}
        memory = _read_memory(header, unread, settings["anchors"])
        _require(not unread, f"it has unexpected tensors, such as {next(iter(unread), '')!r}")
    except UnreadableState:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, RecursionError) as error:
        raise _damaged(f"its header is incomplete ({type(error).__name__}: {error})") from error
    return memory


def _damaged(cause: str) -> UnreadableState:
    return UnreadableState(f"is damaged: {cause}. Restore it from a copy, or consolidate again.")


def _require(condition: object, cause: str) -> None:
    if not condition:
        raise _damaged(cause)


def _check_header(header: dict[str, Any], settings: dict[str, Any]) -> None:
    if header["format"] > FORMAT:
        raise UnreadableState(
            f"has format {header['format']}, newer than this limpet's {FORMAT}. Upgrade limpet."
        )
    _require(header["format"] == FORMAT, f"there is no format {header['format']!r}")
    stored = header["settings"]
    for key in settings | stored:
        if stored.get(key) != settings.get(key):
            raise UnreadableState(
                f"was made with {key}={stored.get(key)!r}, but this penalty has "
                f"{key}={settings.get(key)!r}, which changes what the stored curvature means. "
                f"Create the penalty with the stored settings: {stored}."
            )


def _read_memory(header: dict[str, Any], tensors: dict[str, Any], anchors: str) -> Memory:
    shapes = {name: tuple(entry["shape"]) for name, entry in header["parameters"].items()}
    treatments = {name: str(entry["treatment"]) for name, entry in header["parameters"].items()}
    history = tuple((str(summary), count) for summary, count in header["history"])
    counts = [*(size + 1 for shape in shapes.values() for size in shape), *(n for _, n in history)]
    _require(all(type(n) is int and n > 0 for n in counts), "a size or a count is no whole number")
    _require(history or not shapes, "it holds parameters but no task")

    diagonals = {}
    for name in header["diagonals"]:
        prefix = f"diagonal/{name}"
        held = diagonals[name] = HeldDiagonal(
            _take(tensors, f"{prefix}/curvature", shapes[name]),
            _take(tensors, f"{prefix}/anchor", shapes[name]),
            _take(tensors, f"{prefix}/offset", ()),
        )
        negative = (held.curvature < 0).any() or held.offset < 0
        _require(not negative, f"the curvature of {name!r} is negative")
    layers = []
    for index, entries in enumerate(header["layers"]):
        blocks = tuple(Block(e["name"], shapes[e["name"]], e["transposed"]) for e in entries)
        layers.append(_read_layer(blocks, tensors, f"layer/{index}", anchors))
    return Memory(shapes, treatments, diagonals, tuple(layers), history)


def _read_layer(
    blocks: tuple[Block, ...], tensors: dict[str, Any], prefix: str, anchors: str
) -> HeldLayer:
    terms, groups, outputs = tensors[f"{prefix}/output_factors"].shape[:3]
    inputs = sum(block.columns for block in blocks)
    fits = all(
        block.outputs_first[0] == groups * outputs
        and block.transposed in (False, len(block.shape) == 2)
        for block in blocks
    )
    _require(fits and terms, f"the factors of {blocks[0].name!r} do not fit its shape")
    layer = HeldLayer(
        blocks,
        _take(tensors, f"{prefix}/output_factors", (terms, groups, outputs, outputs)),
        _take(tensors, f"{prefix}/input_factors", (terms, groups, inputs, inputs)),
        _take(
            tensors,
            f"{prefix}/anchors",
            (terms if anchors == "each" else 1, groups, outputs, inputs),
        ),
        _take(tensors, f"{prefix}/input_sum", (groups, inputs, inputs)),
    )
    for factor in (*layer.output_factors, *layer.input_factors, layer.input_sum):
        _require(_semidefinite(factor), f"the curvature of {blocks[0].name!r} is negative")
    return layer


def _take(tensors: dict[str, Any], key: str, shape: tuple[int, ...]) -> Tensor:
    tensor = tensors.pop(key, None)
    _require(isinstance(tensor, Tensor), f"the tensor {key!r} is missing")
    right_type = tensor.dtype in (torch.float32, torch.float64)
    _require(right_type and tensor.shape == shape, f"{key!r} has the wrong shape or dtype")
    _require(all_finite(tensor), f"{key!r} holds NaN or infinity")
    return tensor


def _semidefinite(factor: Tensor) -> bool:
    """Symmetric, and with no eigenvalue further below zero than float32 rounding explains."""
    wide = factor.double()
    diagonal = wide.diagonal(0, -2, -1)
    slack = 1e-4 * diagonal.sum(-1, keepdim=True) + torch.finfo(torch.float32).tiny
    if (diagonal < 0).any() or ((wide - wide.mT).abs() > slack[..., None]).any():
        return False
    return not torch.linalg.cholesky_ex(wide + slack.expand_as(diagonal).diag_embed()).info.any()
