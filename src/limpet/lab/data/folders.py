"""A folder of images: a folder for each class, under `train` and `test` or not."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from limpet.errors import BadValueError, UnreadableError
from limpet.lab.data.examples import Labelled
from limpet.lab.data.image_files import ENDINGS, labelled_images

_LAYOUT = (
    "Give each class a folder of JPEG, PNG or other common images, as in photos/cat/1.jpg, or in "
    "photos/train/cat/1.jpg and photos/test/cat/2.jpg."
)
# What operating systems and file servers leave behind, besides names that start with a dot.
_SYSTEM_FILES = {"__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini", "icon\r"}
_PARTS = {"train": "train|training", "test": "test|testing", "val": "val|valid|validation"}

Route = tuple[str, ...]
"""The names that lead from a folder to a file."""


def read_folder(root: Path) -> tuple[dict[str, Labelled], list[str]]:
    """The examples by part, and warnings about the folder."""
    routes = list(_walk(root, ()))
    images = [route for route in routes if Path(route[-1]).suffix.lower() in ENDINGS]
    if not images:
        others = f", only such as {_joined(routes[0])!r}" if routes else ""
        raise BadValueError(
            f"it is a folder with no images{others}. {_LAYOUT} Name .npz files one by one."
        )
    parts, remarks, used, homes = {}, [], set(), set()
    for part, (depth, inside) in _parts(images).items():
        files = [route for route in inside if len(route) > depth + 1]
        if not files:
            raise BadValueError(f"images such as {_joined(inside[0])!r} have no class. {_LAYOUT}")
        # macOS stores é as two characters.
        labels = [unicodedata.normalize("NFC", route[depth]) for route in files]
        paths = [root.joinpath(*route) for route in files]
        parts[part] = labelled_images(list(zip(labels, paths, strict=True)))
        remarks += _nesting_warnings(files, depth)
        used.update(files)
        homes.add(files[0][:depth])
    # A README or a table beside the classes is usual. Among the images, it may be a lost example.
    left = (set(images) | {route for route in routes if _is_below(route, homes)}) - used
    if unused := sorted(_joined(route) for route in left):
        remarks.append(
            f"{len(unused):,} of its files, such as {unused[:5]}, are passed over: they are not "
            "images of a known format, or not in a class's folder of the training or test part."
        )
    return parts, remarks


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Route]:
    if (real := folder.resolve()) in above:
        return  # a link back up
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise UnreadableError(f"{folder} can't be listed ({error.strerror}).") from error
    for entry in entries:
        if entry.name.startswith(".") or entry.name.lower() in _SYSTEM_FILES:
            continue
        if entry.is_dir():
            yield from ((entry.name, *route) for route in _walk(entry, (*above, real)))
        else:
            yield (entry.name,)


def _parts(images: list[Route], depth: int = 0) -> dict[str, tuple[int, list[Route]]]:
    """Each part's images, with the depth at which their routes name the class."""
    folders = _by_folder(images, depth)
    named = {name: part for name in folders if (part := _part_named(name))}
    of_classes = [name for name in named if _is_nested(folders[name], depth + 1)]
    # A class may be called "train", too. Then it holds images, and has many siblings.
    if of_classes and 2 * len(named) >= len(folders):
        chosen = {named[name]: name for name in of_classes}
        if len(chosen) < len(of_classes):
            raise BadValueError(
                f"several of its folders {of_classes} stand for one part. Give the one to train "
                "on as files, and the one to test on as test_files."
            )
        if (validation := chosen.pop("val", None)) is not None:
            chosen.setdefault("test" if "train" in chosen else "", validation)
        return {part: _unwrapped(folders[name], depth + 1) for part, name in chosen.items()}
    if named and len(named) == len(folders):
        raise BadValueError(f"the images in {sorted(named)} have no class. {_LAYOUT}")
    if _is_wrapper(images, depth):
        return _parts(next(iter(folders.values())), depth + 1)
    return {"": (depth, images)}


def _unwrapped(images: list[Route], depth: int) -> tuple[int, list[Route]]:
    if _is_wrapper(images, depth):
        (inside,) = _by_folder(images, depth).values()
        return _unwrapped(inside, depth + 1)
    return depth, images


def _is_wrapper(images: list[Route], depth: int) -> bool:
    """Whether one folder holds all the others, as unpacking an archive often leaves it."""
    return len(_by_folder(images, depth)) == 1 and _is_nested(images, depth + 1)


def _is_nested(images: list[Route], depth: int) -> bool:
    return 2 * sum(len(route) > depth + 1 for route in images) > len(images)


def _by_folder(images: list[Route], depth: int) -> dict[str, list[Route]]:
    folders = defaultdict(list)
    for route in images:
        if len(route) > depth + 1:
            folders[route[depth]].append(route)
    return folders


def _part_named(name: str) -> str | None:
    """The part that a name such as `Train`, `seg_test` or `validationSet` stands for."""
    for part, words in _PARTS.items():
        if re.search(f"(?<![a-z])({words})(set|data|images)?(?![a-z])", name.lower()):
            return part
    return None


def _nesting_warnings(images: list[Route], depth: int) -> list[str]:
    """Folders of domains or of tasks look like classes, but hold the same folders each."""
    classes = _by_folder(images, depth)
    first, *others = (set(_by_folder(each, depth + 1)) for each in classes.values())
    if not others or len(shared := first.intersection(*others)) < 2:
        return []
    return [
        f"The classes are taken to be {list(classes)[:5]}, but each holds the folders "
        f"{sorted(shared)[:5]}. If they are tasks, list them as files, one for each task."
    ]


def _is_below(route: Route, homes: set[Route]) -> bool:
    """Whether it lies where a class's images would, under one of the folders of classes."""
    return any(route[: len(home)] == home and len(route) > len(home) + 1 for home in homes)


def _joined(route: Route) -> str:
    return "/".join(route)
