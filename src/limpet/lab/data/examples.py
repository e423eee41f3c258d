"""Finding the inputs and labels among a user's named arrays, and checking them."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from limpet.errors import BadValueError
from limpet.lab.data.lazy import Inputs

NAMES = {
    "inputs": {"x", "input", "inputs", "image", "images", "data", "features"},
    "labels": {"y", "label", "labels", "target", "targets"},
}
PARTS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_WORDS = re.compile("|".join(sorted({*PARTS, *NAMES["inputs"], *NAMES["labels"]}, reverse=True)))


class Labelled(NamedTuple):
    inputs: Inputs
    labels: NDArray[Any]
    """One an example: whole numbers or strings, as the user wrote them."""


def find_examples(arrays: Mapping[str, Any]) -> dict[str, Labelled]:
    """The examples by part: "train", "test", or "" where the names don't say."""
    names: dict[str, dict[str, str]] = {}
    for name in arrays:
        if (meaning := _meaning(name)) is None:
            continue
        part, role = meaning
        if (other := names.setdefault(part, {}).setdefault(role, name)) != name:
            raise BadValueError(
                f"both {other!r} and {name!r} could be the {role}. Keep one of them."
            )
    if not names or any(len(roles) < 2 for roles in names.values()) or {"", "train"} <= {*names}:
        raise BadValueError(
            f"its arrays are named {list(arrays)[:20]}. Name them x and y, or x_train, y_train, "
            "x_test and y_test: numpy.savez(path, x=inputs, y=labels)."
        )
    return {part: _pair(arrays, roles["inputs"], roles["labels"]) for part, roles in names.items()}


def ignored_names(arrays: Mapping[str, Any]) -> list[str]:
    return [name for name in arrays if _meaning(name) is None]


def _meaning(name: str) -> tuple[str, str] | None:
    """The part and the role that a name such as `X_train`, `testY` or `labels` stands for."""
    letters = re.sub("[-_ .]", "", str(name).lower())
    words = _WORDS.findall(letters)
    parts = [PARTS[word] for word in words if word in PARTS]
    roles = [role for word in words for role, known in NAMES.items() if word in known]
    if "".join(words) != letters or len(parts) > 1 or len(roles) != 1:
        return None
    return "".join(parts), roles[0]


def _pair(arrays: Mapping[str, Any], inputs_name: str, labels_name: str) -> Labelled:
    inputs = checked_inputs(as_array(arrays[inputs_name]), inputs_name)
    labels = checked_labels(as_array(arrays[labels_name]), labels_name)
    if len(inputs) != len(labels):
        raise BadValueError(
            f"{inputs_name!r} has {len(inputs):,} examples and {labels_name!r} has "
            f"{len(labels):,}. Give one label an example, with examples on the first axis."
        )
    return Labelled(inputs, labels)


def as_array(value: Any) -> NDArray[Any]:
    """Also of tensors that NumPy refuses, and of strings as pandas holds them."""
    if isinstance(value, torch.Tensor):
        dense = value.detach().to_dense()
        is_narrow = dense.is_floating_point() and dense.element_size() < 4
        return (dense.float() if is_narrow else dense).numpy(force=True)
    if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
        value = [as_array(each) for each in value]
    array = np.asarray(value)
    is_text = array.dtype.hasobject and all(isinstance(each, str) for each in array.flat)
    return array.astype(str) if is_text else array


def checked_inputs(array: NDArray[Any], name: str, first: int = 0) -> NDArray[Any]:
    """`first` is the number of the first example, for messages."""
    if array.dtype.kind not in "biuf" or array.ndim == 0 or array.size == 0:
        raise BadValueError(
            f"{name!r} has the type {array.dtype} and the shape {array.shape}. Inputs must be "
            "real numbers, with examples on the first axis."
        )
    if array.dtype.kind == "f":
        with np.errstate(over="ignore"):  # what overflows is refused just below
            array = array.astype(np.float32, copy=False)
        finite = np.isfinite(array).reshape(len(array), -1).all(1)
        if not finite.all():
            raise BadValueError(
                f"{name}[{first + finite.argmin()}] holds NaN or infinity as float32. Fill in or "
                "remove such examples."
            )
    array = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
    return array[:, None] if array.ndim == 1 else array


def checked_labels(array: NDArray[Any], name: str) -> NDArray[Any]:
    is_number = array.dtype.kind in "biuf"
    if array.ndim == 2 and 1 in array.shape:
        array = array.ravel()
    elif array.ndim == 2 and is_number and array.size and _is_one_hot(array):
        array = array.argmax(1)
    if array.ndim != 1 or not (is_number or array.dtype.kind in "US"):
        raise BadValueError(
            f"{name!r} has the type {array.dtype} and the shape {array.shape}. Labels must be one "
            "whole number, string or one-hot row an example."
        )
    if not is_number:
        return np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array
    with np.errstate(invalid="ignore"):
        whole = array.astype(np.int64)
    if (inexact := whole != array).any():
        raise BadValueError(
            f"{name}[{inexact.argmax()}] is {array[inexact.argmax()]}, which names no class. "
            "Labels must be whole numbers or strings: the lab only classifies."
        )
    return whole


def _is_one_hot(array: NDArray[Any]) -> bool:
    return bool(np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all())
