"""Reading an expert from its penalty, and checking that it was tuned from this base."""

import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from limpet.errors import (
    BadTypeError,
    BadValueError,
    LimpetWarning,
    MismatchError,
    NotFiniteError,
    UnsupportedError,
)
from limpet.penalty import Penalty
from limpet.penalty.formats import Saved, decode
from limpet.penalty.held import TermGroup
from limpet.support import headers
from limpet.support.quantised import is_quantised
from limpet.support.tensors import all_finite
from limpet.weights.anchors import Anchor
from limpet.weights.fingerprints import Fingerprint
from limpet.weights.parameters import find, own_names, select, tied_names
from limpet.weights.record import HALF_PRECISIONS, ModelRecord, checksums, running_statistics

# What PEFT adds to the names of the model that it wraps.
_WRAPPING = re.compile(r"(?<![^.])(base_model\.model|base_layer|modules_to_save\.[^.]+)\.")


class Expert(NamedTuple):
    """Its terms, anchors and running statistics, under the base model's names."""

    held: list[TermGroup]
    statistics: dict[str, Tensor]


def read_expert(model: nn.Module, source: object, place: int) -> Expert:
    expert, saved = _read(source, place)
    _require_one_expert(expert, saved)
    shapes = {n: saved.state.shapes[n] for held in saved.state.held for n in held.names}
    names = _model_names(model, shapes, expert)
    record = saved.state.record
    _require_same_ties(model, names, record, expert)
    sums = {} if record is None else record.renamed(names).checksums
    everything = [held.renamed(names) for held in saved.state.held]
    base = select(model, names.values())
    anchors = [(name, anchor) for held in everything for name, anchor in held.anchors.items()]
    for name, anchor in anchors:
        _require_same_base(model, name, anchor, sums.get(name), expert)
    if not any(_differs(base[name], anchor) for name, anchor in anchors):
        raise BadValueError(
            f"{expert} is anchored at the weights that `model` has, so it would add nothing. If "
            "it was consolidated before tuning, as under `max_drift`, consolidate a fresh penalty "
            "on the tuned model and its own data. If `model` is that expert, pass the base."
        )
    return Expert(everything, _statistics(model, record, expert))


def change_of(base: Tensor, anchor: Anchor) -> Tensor:
    """The expert's weight less the base's, for an anchor that is fitted to it."""
    return anchor.change(base, ()).neg_()


def _read(source: object, place: int) -> tuple[str, Saved]:
    if isinstance(source, Penalty):
        expert, encoded = f"`penalties[{place}]`", source.state_dict()
    elif isinstance(source, str | os.PathLike):
        expert, encoded = f"The file {source}", headers.read(Path(source))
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


def _model_names(
    model: nn.Module, shapes: Mapping[str, tuple[int, ...]], expert: str
) -> dict[str, str]:
    names = {}
    for name, shape in shapes.items():
        own = names[name] = _in_model(model, name)
        if (parameter := find(model, own)) is None:
            raise MismatchError(
                f"{expert} holds {name!r}, and the model has no such parameter. Pass the base "
                "that the expert was tuned from. Plain LoRA layers need a penalty with "
                "`adapters=`; for other adapters, consolidate after `merge_and_unload()`. Drop a "
                "head of the expert's own with `penalty.release`."
            )
        if is_quantised(parameter):
            raise UnsupportedError(
                f"The model's {own!r} is quantised, and cannot take a merged weight. Merge into "
                "the dequantised model, and quantise the result."
            )
        if not nn.parameter.is_lazy(parameter) and parameter.shape != shape:
            raise MismatchError(
                f"{expert} holds {name!r} with the shape {shape}, and the model's has "
                f"{tuple(parameter.shape)}. Pass the base that the expert was tuned from, or drop "
                "that parameter with `penalty.release`."
            )
    return dict(zip(names, own_names(model, names.values(), "penalties"), strict=True))


def _in_model(model: nn.Module, name: str) -> str:
    return name if find(model, name) is not None else _WRAPPING.sub("", name)


def _require_same_ties(
    model: nn.Module, names: Mapping[str, str], record: ModelRecord | None, expert: str
) -> None:
    """Writing a tied weight changes every layer that uses it, and no other."""
    tied = tied_names(model)
    for name, own in names.items():
        ours = set(tied.get(own, [own]))
        if record is not None:
            theirs = {_in_model(model, each) for each in record.tied.get(name, [name])}
        elif "modules_to_save" in name or _in_model(model, name) != own:  # all that old files show
            theirs = {_in_model(model, name)}
        else:
            continue
        if untied := ours - theirs:
            raise MismatchError(
                f"{expert} holds {name!r} apart from {min(untied)!r}, but the model ties it to "
                "that. Untie them in the model, as by `tie_word_embeddings=False` with a copy of "
                "the weight in each."
            )
        if apart := {each for each in theirs - ours if find(model, each) is not None}:
            raise MismatchError(
                f"{expert} ties {name!r} to {min(apart)!r}, and the model does not. Tie them in "
                "the model."
            )


def _statistics(model: nn.Module, record: ModelRecord | None, expert: str) -> dict[str, Tensor]:
    ours = running_statistics(model)
    if record is None:
        if ours:
            warnings.warn(
                f"{expert} holds no running statistics, so the base's count in their place. "
                "Consolidate the expert again, or run `torch.optim.swa_utils.update_bn` after "
                "the merge.",
                LimpetWarning,
                stacklevel=4,
            )
        return {}
    theirs = {n if n in ours else _WRAPPING.sub("", n): v for n, v in record.statistics.items()}
    return {n: v for n, v in theirs.items() if n in ours and v.shape == ours[n].shape}


def _require_same_base(
    model: nn.Module, name: str, anchor: Anchor, sums: list[int] | None, expert: str
) -> None:
    weight = find(model, name)
    assert weight is not None
    if not all_finite(weight):
        raise NotFiniteError(f"The model's {name!r} holds NaN or infinity. Pass the intact base.")
    if anchor.base is not None and not _matches(weight, anchor.base, sums):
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


def _matches(weight: Tensor, fingerprint: Fingerprint, sums: list[int] | None) -> bool:
    """A fingerprint allows for half precision's rounding, which a whole merge can stay within."""
    if not fingerprint.excess(weight) <= 0:
        return False
    used = (fingerprint.rounding, torch.finfo(weight.dtype).eps)
    halves = [i for i, dtype in enumerate(HALF_PRECISIONS) if torch.finfo(dtype).eps in used]
    return sums is None or len(halves) != 1 or checksums(weight)[halves[0]] == sums[halves[0]]


def _differs(base: Tensor, anchor: Anchor) -> bool:
    """By more than a cast, for the expert may have been tuned in another precision."""
    tuned = (base + change_of(base, anchor.fitted(base))).to(base.dtype)
    dtypes = (base.dtype, torch.float32, torch.float16, torch.bfloat16)
    return not any(torch.equal(tuned, base.to(dtype).to(base.dtype)) for dtype in dtypes)
