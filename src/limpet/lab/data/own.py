"""A user's files or arrays as data sets, and the digest of their content."""

import hashlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from limpet.lab.data.dataset import Dataset
from limpet.lab.data.examples import Labelled, find_examples, ignored_names
from limpet.lab.data.npz import Archive

MAX_CLASSES = 10_000
_TESTED_ONE_IN = 5

Source = Path | Mapping[str, Any]


def load_own(
    sources: Sequence[Source], test_sources: Sequence[Source], scenario: str, scale: float | None
) -> list[Dataset]:
    """One data set a source. They number their classes alike only if domain-incremental."""
    tests: Sequence[Source | None] = test_sources or [None] * len(sources)
    pairs = [_train_and_test(*each) for each in zip(sources, tests, strict=True)]
    _require_alike([part for pair in pairs for part in pair])
    classes = [np.unique(train.labels) for train, _ in pairs]
    together = np.unique(np.concatenate(classes))
    if scenario == "class-incremental" and len(together) < sum(map(len, classes)):
        raise ValueError(
            "The tasks have labels in common, so they are not class-incremental. Give each class "
            "its own label, or choose the scenario task-incremental or domain-incremental."
        )
    if scenario == "domain-incremental":
        classes = [together] * len(pairs)
    elif len(pairs) > 1 and (total := sum(map(len, classes))) > MAX_CLASSES:
        raise ValueError(
            f"The tasks have {total:,} classes in all, past the limit of {MAX_CLASSES:,}. Check "
            "that the labels name classes."
        )
    datasets = []
    for source, (train, test), names in zip(sources, pairs, classes, strict=True):
        with _naming(source):
            datasets.append(_dataset(train, test, names, scale))
    return datasets


def content_digest(datasets: Sequence[Dataset], cut: object) -> str:
    """The same for the same examples, however they were named, compressed or laid out."""
    digest = hashlib.sha256(repr(cut).encode())
    for each in datasets:
        digest.update(ascii((each.names, each.scale)).encode())
        for array in (each.train_inputs, each.train_labels, each.test_inputs, each.test_labels):
            digest.update(f"{array.dtype.name}{array.shape}".encode())
            digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


@contextmanager
def _naming(source: Source) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        name = source if isinstance(source, Path) else "The data"
        raise ValueError(f"{name} can't be used: {error}") from error


def _parts(source: Source) -> tuple[dict[str, Labelled], list[str]]:
    """The examples by part, and the names of the other arrays."""
    with _naming(source):
        arrays = Archive(source) if isinstance(source, Path) else source
        return find_examples(arrays), ignored_names(arrays)


def _train_and_test(source: Source, test_source: Source | None) -> tuple[Labelled, Labelled]:
    parts, ignored = _parts(source)
    test_parts = parts if test_source is None else _parts(test_source)[0]
    train = parts.get("train") or parts.get("")
    with _naming(source):
        if train is None:
            raise ValueError("it holds only test examples. Give it as a test file.")
    if test_source is None:
        if ignored and "test" not in parts:
            warnings.warn(
                f"A fifth of each class is held out for testing, and the arrays {ignored[:20]} "
                "are ignored. If they hold a test set, name them x_test and y_test.",
                stacklevel=1,
            )
        return (train, parts["test"]) if "test" in parts else _hold_out_test(train)
    with _naming(test_source):
        test = test_parts.get("test") or test_parts.get("")
        if test is None:
            raise ValueError("it holds only training examples. Name its arrays x_test and y_test.")
    return train, test


def _hold_out_test(examples: Labelled) -> tuple[Labelled, Labelled]:
    """A fifth of each class, and the same one for every seed."""
    shuffled = np.random.RandomState(0).permutation(len(examples.labels))
    by_class = shuffled[np.argsort(examples.labels[shuffled], kind="stable")]
    tested = np.zeros(len(by_class), bool)
    tested[by_class[_TESTED_ONE_IN - 1 :: _TESTED_ONE_IN]] = True
    inputs, labels = examples
    return Labelled(inputs[~tested], labels[~tested]), Labelled(inputs[tested], labels[tested])


def _require_alike(parts: Sequence[Labelled]) -> None:
    forms = {
        f"{'uint8' if inputs.dtype == np.uint8 else 'other'} inputs of shape {inputs.shape[1:]} "
        f"with {'strings' if labels.dtype.kind == 'U' else 'numbers'} as labels"
        for inputs, labels in parts
    }
    if len(forms) > 1:
        raise ValueError(
            f"The data mixes {' and '.join(sorted(forms))}. Save the training and test examples "
            "of all tasks in one form."
        )


def _dataset(train: Labelled, test: Labelled, names: Any, scale: float | None) -> Dataset:
    if not 2 <= len(names) <= MAX_CLASSES:
        raise ValueError(
            f"it has {len(names):,} different labels, outside 2 to {MAX_CLASSES:,}. Check that "
            "the labels name classes."
        )
    if len(strays := np.setdiff1d(test.labels, names)):
        raise ValueError(
            f"the label {strays[0].item()!r} is among its test examples only. Give every class "
            "some training examples."
        )
    if len(test.labels) == 0:
        raise ValueError("it has too few examples to hold some out for testing. Add more.")
    return Dataset(
        train.inputs,
        np.searchsorted(names, train.labels),
        test.inputs,
        np.searchsorted(names, test.labels),
        classes=len(names),
        scale=scale or (255.0 if train.inputs.dtype == np.uint8 else 1.0),
        names=tuple(names.tolist()),
    )
