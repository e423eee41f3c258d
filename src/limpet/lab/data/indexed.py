"""A torch `Dataset`, or anything else with a length and numbered examples, as a store."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from limpet.errors import BadValueError
from limpet.lab.data.examples import NAMES, Labelled, as_array, checked_inputs, checked_labels
from limpet.lab.data.images import as_shown, fitted, shape_of
from limpet.lab.data.lazy import LazyInputs, Shape, Store, fingerprint
from limpet.lab.data.seeding import seeded
from limpet.lab.user_code.importing import user_errors

_KEYS = (NAMES["inputs"] | {"img", "pixel_values"}, NAMES["labels"])
_READ_TWICE = 64


def labelled_items(dataset: Any) -> Labelled:
    store = Items(dataset)
    return Labelled(LazyInputs.all_of(store), store.labels)


class Items(Store):
    """Making one reads every example once, to check it and to learn its label and its hash."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        if len(dataset) == 0:
            raise BadValueError("its Dataset is empty. Check where it looks for its examples.")
        self._image_shapes: list[Shape] = []
        self.fingerprints, labels = [], []
        with seeded(0):
            for number in range(len(dataset)):
                example, label = self._item(number)
                self._note(example, number)
                labels.append(label)
        if len({label.shape for label in labels}) > 1:
            raise BadValueError("its labels differ in shape. Give each example one class.")
        self.labels = checked_labels(np.array(labels), "labels")
        with seeded(1):
            self.is_augmented = any(
                _fingerprint(self._item(number)[0]) != mark
                for number, mark in enumerate(self.fingerprints[:_READ_TWICE])
            )

    def image_shapes(self) -> list[Shape]:
        return self._image_shapes

    def read(self, numbers: list[int], shape: Shape, seed: int) -> list[NDArray[Any]]:
        with seeded(seed):
            examples = (self._item(number)[0] for number in numbers)
            return [fitted(each, shape) if self.shape is None else each for each in examples]

    def _note(self, example: Any, number: int) -> None:
        self.fingerprints.append(_fingerprint(example))
        if isinstance(example, Image.Image):
            self._image_shapes.append(shape_of(example))
            form = "an image"
        else:
            self.shape, self.dtype = example.shape, example.dtype
            form = f"{'uint8' if example.dtype == np.uint8 else 'numbers'} of shape {example.shape}"
        if number == 0:
            self._form = form
        if form != self._form:
            raise BadValueError(
                f"example 0 is {self._form}, and example {number} is {form}. Resize or pad them "
                "alike, or return PIL images, which may differ."
            )

    def _item(self, number: int) -> tuple[Any, NDArray[Any]]:
        with user_errors(f"reading example {number} of the Dataset failed"):
            example, label = _pair(self._dataset[number])
            if isinstance(example, Image.Image):
                return as_shown(example), as_array(label).squeeze()
            # Copies, for a Dataset may fill one buffer again and again.
            array, label = as_array(example).copy(), as_array(label).squeeze().copy()
        return checked_inputs(array[None], "inputs", first=number)[0], label


def _pair(item: Any) -> tuple[Any, Any]:
    if isinstance(item, tuple | list) and len(item) >= 2:
        return item[0], item[1]
    found = f"a {type(item).__name__}"
    if isinstance(item, Mapping):
        inputs, labels = ([key for key in item if str(key).lower() in known] for known in _KEYS)
        if len(inputs) == len(labels) == 1:
            return item[inputs[0]], item[labels[0]]
        found = f"a mapping of {list(item)[:20]}"
    raise BadValueError(
        f"it is {found}. Return a pair (input, label), or a mapping with one key such as x or "
        "image and one such as y or label."
    )


def _fingerprint(example: Any) -> bytes:
    array = np.asarray(example)
    return fingerprint(f"{array.dtype.name}{array.shape}".encode() + array.tobytes())
