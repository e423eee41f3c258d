"""The kinds of source that a user's examples may come from."""

import os
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Dataset, IterableDataset

from limpet.errors import BadValueError, UnreadableError
from limpet.lab.data.examples import PARTS, Labelled, find_examples, ignored_names
from limpet.lab.data.folders import read_folder
from limpet.lab.data.indexed import labelled_items
from limpet.lab.data.npz import Archive
from limpet.lab.data.seeding import seeded
from limpet.lab.user_code.importing import find_function, importing_from, user_errors
from limpet.lab.values import QualifiedName, checked, explained

ACCEPTED = (
    "Own data is an .npz file from numpy.savez(path, x=inputs, y=labels); a folder with a folder "
    "of images for each class; a mapping such as {'x': inputs, 'y': labels}; a torch Dataset; or "
    "module:function, where the function returns one of these."
)

Source = Any
"""A path, a mapping or a Dataset. A path may end in `module:function`, in the module's folder."""


class Contents(NamedTuple):
    parts: dict[str, Labelled]
    """Under "train", "test", or "" where the source doesn't say."""
    ignored: list[str]
    """The names of arrays that are neither inputs nor labels."""
    remarks: list[str]


def as_source(given: Any) -> Source:
    """In a form that means the same in another process, and from another folder."""
    if isinstance(given, type | FunctionType):
        given = checked("The data's function", QualifiedName, given)
    if isinstance(given, str | os.PathLike):
        return Path(os.path.expanduser(given)).absolute()  # noqa: PTH111
    return given


def read_source(source: Source) -> Contents:
    with naming(source):
        if isinstance(source, Path) and _names_function(source):
            with importing_from(source.parent):
                return _read(_called(source.name))
        return _read(source)


def is_list_of_examples(value: Any) -> bool:
    """Pairs of an input and one label, as against a list of sources."""
    first = value[0] if isinstance(value, list | tuple) and value else None
    if not (isinstance(first, list | tuple) and len(first) == 2):
        return False
    return isinstance(first[1], int | float | str) or getattr(first[1], "shape", None) in ((), (1,))


def naming(source: Source) -> AbstractContextManager[None]:
    return explained(f"{source if isinstance(source, Path) else 'The data'} can't be used: ")


def _read(source: Source) -> Contents:
    if isinstance(source, Path) and source.is_dir():
        parts, remarks = read_folder(source)
        return Contents(parts, [], [f"In {source}: {remark}" for remark in remarks])
    if _is_dataset(source):
        return Contents({"": labelled_items(source)}, [], [])
    if isinstance(source, Path):
        source = _archive(source)
    elif not isinstance(source, Mapping):
        raise BadValueError(f"it is of the type {type(source).__name__}. {_remedy(source)}")
    elif datasets := _datasets_by_part(source):
        parts = {part: labelled_items(dataset) for part, dataset in datasets.items()}
        unused = f"Of {list(source)[:20]}, only 'train' is used. Name a Dataset to test on 'test'."
        return Contents(parts, [], [unused] if "test" not in parts and len(source) > 1 else [])
    return Contents(find_examples(source), ignored_names(source), [])


def _archive(path: Path) -> Archive:
    if not path.is_file():
        raise BadValueError("there is no such file or folder. Check the path.")
    try:
        return Archive(path)
    except UnreadableError as error:
        raise UnreadableError(f"{error} {ACCEPTED}") from error


def _datasets_by_part(given: Mapping[str, Any]) -> dict[str, Any]:
    parts = {PARTS[name]: given[key] for key in given if (name := str(key).lower()) in PARTS}
    return {part: each for part, each in parts.items() if _is_dataset(each)}


def _is_dataset(value: Any) -> bool:
    is_other = isinstance(value, IterableDataset | Mapping | list | tuple | str | bytes)
    is_indexed = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    is_own_class = is_indexed and not is_other and not hasattr(value, "__array__")
    return is_own_class or is_list_of_examples(value)


def _remedy(value: Any) -> str:
    if isinstance(value, DataLoader):
        return "Give its `.dataset`: the lab forms the batches."
    if isinstance(value, Dataset):
        return "The lab shuffles examples by number, so a Dataset needs __len__ and __getitem__."
    if isinstance(value, tuple | list):
        return "Name the parts, as in {'train': one_dataset, 'test': another} or {'x': …, 'y': …}."
    return ACCEPTED


def _names_function(path: Path) -> bool:
    return bool(re.fullmatch(r"[\w.]+:\w+", path.name)) and not path.exists()


def _called(name: str) -> Source:
    function = find_function(name, "data")
    with user_errors("calling it with no arguments failed"), seeded(0):  # it may split at random
        return as_source(function())
