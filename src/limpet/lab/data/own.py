"""A user's sources as data sets, and the digest of their content."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from limpet.errors import BadValueError
from limpet.lab.data.dataset import Dataset
from limpet.lab.data.examples import Labelled
from limpet.lab.data.images import common_shape
from limpet.lab.data.labels import natural_order, spelling_warnings
from limpet.lab.data.lazy import Inputs, LazyInputs, Shape, Store, content
from limpet.lab.data.sources import Contents, Source, naming, read_source

MAX_CLASSES = 10_000
_TESTED_ONE_IN = 5

Pair = tuple[Labelled, Labelled]
"""Training and test examples."""


class LoadedData(NamedTuple):
    datasets: list[Dataset]
    """One a source. They number their classes alike only if domain-incremental."""
    image_shape: Shape | None
    remarks: list[str]
    """Warnings for the user."""


def read_own(
    sources: Sequence[Source],
    test_sources: Sequence[Source],
    scenario: str,
    *,
    scale: float | None = None,
    class_order: str = "natural",
    trim_labels: bool = True,
    image_size: tuple[int, int] | None = None,
    image_shape: Shape | None = None,
) -> LoadedData:
    """`image_shape` is that of an earlier reading, and spares decoding every image again."""
    remarks: list[str] = []
    tests = test_sources or [None] * len(sources)
    pairs = [
        _train_and_test(*each, trim_labels, remarks) for each in zip(sources, tests, strict=True)
    ]
    image_shape = image_shape or _image_shape(pairs, image_size)
    pairs = [(_shaped(train, image_shape), _shaped(test, image_shape)) for train, test in pairs]
    _require_alike([part for pair in pairs for part in pair])
    classes = _classes(pairs, scenario)
    for names in classes if scenario == "task-incremental" else [sorted(set().union(*classes))]:
        remarks += spelling_warnings(names)
    if class_order == "natural":
        classes = [natural_order(names) for names in classes]
    datasets = []
    for source, (train, test), names in zip(sources, pairs, classes, strict=True):
        with naming(source):
            datasets.append(_dataset(train, test, names, scale))
    return LoadedData(datasets, image_shape, list(dict.fromkeys(remarks)))


def content_digest(datasets: Sequence[Dataset], cut: object) -> str:
    """The same for the same examples, however they were named, compressed or laid out."""
    digest = hashlib.sha256(repr(cut).encode())
    for each in datasets:
        digest.update(ascii((each.names, each.scale)).encode())
        for array in (each.train_inputs, each.train_labels, each.test_inputs, each.test_labels):
            digest.update(f"{array.dtype.name}{array.shape}".encode())
            digest.update(content(array))
    return digest.hexdigest()


def _train_and_test(
    source: Source, test_source: Source | None, trim: bool, remarks: list[str]
) -> Pair:
    found = _read(source, trim, remarks)
    with naming(source):
        if (train := found.parts.get("train") or found.parts.get("")) is None:
            raise BadValueError("it holds only test examples. Give it as a test file.")
    if test_source is None:
        if found.ignored and "test" not in found.parts:
            remarks.append(
                f"A fifth of each class is held out for testing, and the arrays "
                f"{found.ignored[:20]} are ignored. If they hold a test set, name them x_test and "
                "y_test."
            )
        return (train, found.parts["test"]) if "test" in found.parts else _hold_out_test(train)
    found = _read(test_source, trim, remarks)
    with naming(test_source):
        if (test := found.parts.get("test") or found.parts.get("")) is None:
            raise BadValueError(
                "it holds only training examples. Name its arrays x_test and y_test, or its "
                "folder test."
            )
    return train, test


def _hold_out_test(examples: Labelled) -> Pair:
    """A fifth of each class, and the same one for every seed."""
    shuffled = np.random.RandomState(0).permutation(len(examples.labels))
    by_class = shuffled[np.argsort(examples.labels[shuffled], kind="stable")]
    tested = np.zeros(len(by_class), bool)
    tested[by_class[_TESTED_ONE_IN - 1 :: _TESTED_ONE_IN]] = True
    inputs, labels = examples
    return Labelled(inputs[~tested], labels[~tested]), Labelled(inputs[tested], labels[tested])


def _read(source: Source, trim: bool, remarks: list[str]) -> Contents:
    found = read_source(source)
    remarks += found.remarks
    for name, (inputs, labels) in found.parts.items():
        if trim and labels.dtype.kind == "U":
            found.parts[name] = Labelled(inputs, trimmed := np.char.strip(labels))
            if padded := np.unique(labels[labels != trimmed]).tolist():
                remarks.append(f"The space around labels such as {padded[:5]} is removed.")
    return found


def _images_of(inputs: Inputs) -> Store | None:
    return inputs.store if isinstance(inputs, LazyInputs) and inputs.store.shape is None else None


def _image_shape(pairs: Sequence[Pair], size: tuple[int, int] | None) -> Shape | None:
    stores = dict.fromkeys(_images_of(part.inputs) for pair in pairs for part in pair)
    shapes = [shape for store in stores if store is not None for shape in store.image_shapes()]
    if size is not None and not shapes:
        raise BadValueError(
            "image_size is for image files and PIL images, and this data has arrays. Resize them "
            "yourself, or leave it out."
        )
    return common_shape(shapes, size) if shapes else None


def _shaped(part: Labelled, image_shape: Shape | None) -> Labelled:
    if image_shape and isinstance(part.inputs, LazyInputs) and _images_of(part.inputs):
        return Labelled(replace(part.inputs, example_shape=image_shape), part.labels)
    return part


def _require_alike(parts: Sequence[Labelled]) -> None:
    forms = {
        f"{'uint8' if inputs.dtype == np.uint8 else 'other'} inputs of shape {inputs.shape[1:]} "
        f"with {'strings' if labels.dtype.kind == 'U' else 'numbers'} as labels"
        for inputs, labels in parts
    }
    if len(forms) > 1:
        raise BadValueError(
            f"The data mixes {' and '.join(sorted(forms))}. Save the training and test examples "
            "of all tasks in one form."
        )


def _classes(pairs: Sequence[Pair], scenario: str) -> list[list[Any]]:
    """Each task's labels, sorted."""
    classes = [np.unique(train.labels).tolist() for train, _ in pairs]
    together, total = sorted(set().union(*classes)), sum(map(len, classes))
    if scenario == "class-incremental" and len(together) < total:
        raise BadValueError(
            "The tasks have labels in common, so they are not class-incremental. Give each class "
            "its own label, or choose the scenario task-incremental or domain-incremental."
        )
    if scenario == "domain-incremental":
        return [together] * len(pairs)
    if len(pairs) > 1 and total > MAX_CLASSES:
        raise BadValueError(
            f"The tasks have {total:,} classes in all, past the limit of {MAX_CLASSES:,}. Check "
            "that the labels name classes."
        )
    return classes


def _dataset(train: Labelled, test: Labelled, names: list[Any], scale: float | None) -> Dataset:
    if not 2 <= len(names) <= MAX_CLASSES:
        raise BadValueError(
            f"it has {len(names):,} different labels, outside 2 to {MAX_CLASSES:,}. Check that "
            "the labels name classes."
        )
    if len(unseen := np.setdiff1d(test.labels, names)):
        raise BadValueError(
            f"the label {unseen[0].item()!r} is among its test examples only. Give every class "
            "some training examples."
        )
    if len(test.labels) == 0:
        raise BadValueError("it has too few examples to hold some out for testing. Add more.")
    order = np.argsort(names)
    return Dataset(
        train.inputs,
        order[np.searchsorted(names, train.labels, sorter=order)],
        test.inputs,
        order[np.searchsorted(names, test.labels, sorter=order)],
        classes=len(names),
        scale=scale or (255.0 if train.inputs.dtype == np.uint8 else 1.0),
        names=tuple(names),
    )
