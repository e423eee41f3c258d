"""Finding the inputs and labels among a user's named arrays, and checking them."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_ROLES = {
    "inputs": {"x", "input", "inputs", "image", "images", "data", "features"},
    "labels": {"y", "label", "labels", "target", "targets"},
}
_PARTS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_WORDS = re.compile("|".join(sorted({*_PARTS, *_ROLES["inputs"], *_ROLES["labels"]}, reverse=True)))


class Labelled(NamedTuple):
    inputs: NDArray[Any]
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
            raise ValueError(f"both {other!r} and {name!r} could be the {role}. Keep one of them.")
    if not names or any(len(roles) < 2 for roles in names.values()) or {"", "train"} <= {*names}:
        raise ValueError(
            f"its arrays are named {list(arrays)[:20]}. Name them x and y, or x_train, y_train, "
            "x_test and y_test: numpy.savez(path, x=inputs, y=labels)."
        )
    return {part: _pair(arrays, roles["inputs"], roles["labels"]) for part, roles in names.items()}


def ignored_names(arrays: Mapping[str, Any]) -> list[str]:
    return [name for name in arrays if _meaning(name) is None]


def _meaning(name: str) -> tuple[str, str] | None:
    """The part and the role that a name such as `X_train`, `testY` or `labels` stands for."""
    letters = re.sub("[-_ .]", "", name.lower())
    words = _WORDS.findall(letters)
    parts = [_PARTS[word] for word in words if word in _PARTS]
    roles = [role for word in words for role, known in _ROLES.items() if word in known]
    if "".join(words) != letters or len(parts) > 1 or len(roles) != 1:
        return None
    return "".join(parts), roles[0]


def _pair(arrays: Mapping[str, Any], inputs_name: str, labels_name: str) -> Labelled:
    inputs = _inputs(np.asarray(arrays[inputs_name]), inputs_name)
    labels = _labels(np.asarray(arrays[labels_name]), labels_name)
    if len(inputs) != len(labels):
        raise ValueError(
            f"{inputs_name!r} has {len(inputs):,} examples and {labels_name!r} has "
            f"{len(labels):,}. Give one label an example, with examples on the first axis."
        )
    return Labelled(inputs, labels)


def _inputs(array: NDArray[Any], name: str) -> NDArray[Any]:
    if array.dtype.kind not in "biuf" or array.ndim == 0 or array.size == 0:
        raise ValueError(
            f"{name!r} has the type {array.dtype} and the shape {array.shape}. Inputs must be "
            "real numbers, with examples on the first axis."
        )
    if array.dtype.kind == "f":
        with np.errstate(over="ignore"):  # what overflows is refused just below
            array = array.astype(np.float32, copy=False)
        finite = np.isfinite(array).reshape(len(array), -1).all(1)
        if not finite.all():
            raise ValueError(
                f"{name}[{finite.argmin()}] holds NaN or infinity as float32. Fill in or remove "
                "such examples."
            )
    array = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
    return array[:, None] if array.ndim == 1 else array


def _labels(array: NDArray[Any], name: str) -> NDArray[Any]:
    is_number = array.dtype.kind in "biuf"
    if array.ndim == 2 and 1 in array.shape:
        array = array.ravel()
    elif array.ndim == 2 and is_number and array.size and _is_one_hot(array):
        array = array.argmax(1)
    if array.ndim != 1 or not (is_number or array.dtype.kind in "US"):
        raise ValueError(
            f"{name!r} has the type {array.dtype} and the shape {array.shape}. Labels must be one "
            "whole number, string or one-hot row an example."
        )
    if not is_number:
        return np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array
    with np.errstate(invalid="ignore"):
        whole = array.astype(np.int64)
    if (inexact := whole != array).any():
        raise ValueError(
            f"{name}[{inexact.argmax()}] is {array[inexact.argmax()]}, which names no class. "
            "Labels must be whole numbers or strings: the lab only classifies."
        )
    return whole


def _is_one_hot(array: NDArray[Any]) -> bool:
    return bool(np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all())
