"""Reading an expert from its penalty, and making sure that it was tuned from this base."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from limpet.errors import (
    BadTypeError,
    BadValueError,
    MismatchError,
    NotFiniteError,
    UnsupportedError,
)
from limpet.penalty import Penalty
from limpet.penalty.files import read_state
from limpet.penalty.formats import Saved, decode
from limpet.penalty.held import Held
from limpet.support.quantised import is_quantised
from limpet.support.tensors import all_finite
from limpet.weights.anchors import Anchor
from limpet.weights.parameters import find, named_parameters, select

# What PEFT adds to the names of the model that it wraps.
_WRAPPING = re.compile(r"(?<![^.])(base_model\.model|base_layer|modules_to_save\.[^.]+)\.")


def read_expert(model: nn.Module, source: object, place: int) -> list[Held]:
    """Its terms and anchors, under the model's names."""
    expert, saved = _opened(source, place)
    _require_one_expert(expert, saved)
    shapes = {n: saved.state.shapes[n] for held in saved.state.held for n in held.names}
    names = _names_in(model, shapes, expert)
    everything = [held.renamed(names) for held in saved.state.held]
    base = select(model, names.values())
    anchors = [(name, anchor) for held in everything for name, anchor in held.anchors.items()]
    for name, anchor in anchors:
        _require_its_base(model, name, anchor, expert)
    if not any(_differs(base[name], anchor) for name, anchor in anchors):
        raise BadValueError(
            f"{expert} is anchored at the weights that `model` has, so it would add nothing. If "
            "it was consolidated before tuning, as under `max_drift`, consolidate a fresh penalty "
            "on the tuned model and its own data. If `model` is that expert, pass the base."
        )
    return everything


def change_of(base: Tensor, anchor: Anchor) -> Tensor:
    """The expert's weight less the base's, for an anchor that is fitted to it."""
    return anchor.change(base, ()).neg_()


def _opened(source: object, place: int) -> tuple[str, Saved]:
    if isinstance(source, Penalty):
        expert, encoded = f"`penalties[{place}]`", source.state_dict()
    elif isinstance(source, str | os.PathLike):
        expert, encoded = f"The file {source}", read_state(Path(source))
    else:
        raise BadTypeError(
            f"`penalties[{place}]` must be a Penalty or the path of a saved one, but is a "
            f"{type(source).__name__}. Consolidate a penalty on each expert after its tuning."
        )
    return expert, decode(encoded, expert)


def _require_one_expert(expert: str, saved: Saved) -> None:
    if not saved.state.held:
        raise BadValueError(f"{expert} holds nothing. Consolidate it after the expert's tuning.")
    if saved.settings.get("anchors") == "each" and saved.state.tasks > 1:
        raise BadValueError(
            f'{expert} has an anchor for each of {saved.state.tasks} tasks (anchors="each"), so '
            'it is no single expert. Use anchors="latest", or a penalty for each task.'
        )


def _names_in(
    model: nn.Module, shapes: Mapping[str, tuple[int, ...]], expert: str
) -> dict[str, str]:
    parameters, names = named_parameters(model), {}
    for name, shape in shapes.items():
        own = names[name] = name if find(model, name) is not None else _WRAPPING.sub("", name)
        if (parameter := find(model, own)) is None:
            raise MismatchError(
                f"{expert} holds {name!r}, and the model has no such parameter. Pass the base "
                "that the expert was tuned from. A LoRA expert needs a penalty with `adapters=`, "
                "and a head of its own must first be dropped with `penalty.release`."
            )
        if is_quantised(parameter):
            raise UnsupportedError(
                f"The model's {own!r} is quantised, and cannot take a merged weight. Merge into "
                "the dequantised model, and quantise the result."
            )
        if own not in parameters:
            raise MismatchError(
                f"{expert} holds {name!r} by itself, but the model ties it to another weight. "
                "Untie it in the model."
            )
        if not nn.parameter.is_lazy(parameter) and parameter.shape != shape:
            raise MismatchError(
                f"{expert} holds {name!r} with the shape {shape}, and the model's has "
                f"{tuple(parameter.shape)}. Pass the base that the expert was tuned from, or drop "
                "that parameter with `penalty.release`."
            )
    return names


def _require_its_base(model: nn.Module, name: str, anchor: Anchor, expert: str) -> None:
    weight = find(model, name)
    assert weight is not None
    if not all_finite(weight):
        raise NotFiniteError(f"The model's {name!r} holds NaN or infinity. Pass the intact base.")
    if anchor.base is not None and not anchor.base.excess(weight) <= 0:
        raise MismatchError(
            f"{expert} holds an adapter on another {name!r} than the model's. Pass the base that "
            "it was tuned from, with no adapter merged in, and dequantised if it was quantised."
        )
    for past in anchor.adapters:
        factors = [find(model, factor) for factor in past.names]
        if all(factor is not None and factor.any() for factor in factors):
            raise MismatchError(
                f"The model carries a trained adapter on {name!r}, which would be added to the "
                "merged weight. Pass the plain base, as PEFT's `model.unload()` gives it."
            )


def _differs(base: Tensor, anchor: Anchor) -> bool:
    """By more than a cast, for the expert may have been tuned in another precision."""
    tuned = (base + change_of(base, anchor.fitted(base))).to(base.dtype)
    dtypes = (base.dtype, torch.float32, torch.float16, torch.bfloat16)
    return not any(torch.equal(tuned, base.to(dtype).to(base.dtype)) for dtype in dtypes)
