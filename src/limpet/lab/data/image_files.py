"""Image files as a store of examples."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from limpet.errors import MismatchError, UnreadableError
from limpet.lab.data.examples import Labelled
from limpet.lab.data.images import as_shown, fitted, shape_of
from limpet.lab.data.lazy import LazyInputs, Shape, Store, fingerprint

ENDINGS = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm", ".pbm"),
}
MAX_FILE_BYTES = 2**30
CACHED_BYTES = 128 * 2**20
# A file's content decides among these. Pillow hands some other formats to outside programs.
_FORMATS = {"JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM"}
_THREADED_FILE_BYTES = 2**13  # below this, threads only wait for each other

Result = TypeVar("Result")


def labelled_images(files: Sequence[tuple[str, Path]]) -> Labelled:
    """From pairs of a label and a file. They are ordered by content, so names change nothing."""
    marks, labels, paths = zip(
        *sorted((fingerprint(_bytes(path)), label, path) for label, path in files), strict=True
    )
    return Labelled(LazyInputs.all_of(ImageFiles(paths, marks)), np.array(labels))


class ImageFiles(Store):
    """It keeps the first `CACHED_BYTES` of what it decodes."""

    def __init__(self, paths: Sequence[Path], fingerprints: Sequence[bytes]) -> None:
        self._paths, self.fingerprints = paths, list(fingerprints)
        self._cache: dict[tuple[int, Shape], NDArray[Any]] = {}
        self._are_large = paths[0].stat().st_size > _THREADED_FILE_BYTES

    def image_shapes(self) -> list[Shape]:
        """Every image is decoded, so that the broken ones are named before any training."""
        found = self._each(self._shape_or_fault, range(len(self._paths)))
        if faults := sorted(each for each in found if isinstance(each, str)):
            more = f", and so are {len(faults) - 10:,} more" if faults[10:] else ""
            raise UnreadableError(f"{'; '.join(faults[:10])}{more}. Replace or remove such files.")
        return [each for each in found if isinstance(each, tuple)]

    def read(self, numbers: list[int], shape: Shape, seed: int) -> list[NDArray[Any]]:
        wanted = [number for number in numbers if (number, shape) not in self._cache]
        fresh = dict(zip(wanted, self._each(partial(self._pixels, shape), wanted), strict=True))
        for number, pixels in fresh.items():
            if (len(self._cache) + 1) * pixels.nbytes <= CACHED_BYTES:
                self._cache[number, shape] = pixels
        return [fresh[each] if each in fresh else self._cache[each, shape] for each in numbers]

    def _each(self, work: Callable[[int], Result], numbers: Sequence[int]) -> list[Result]:
        if not self._are_large or torch.get_num_threads() == 1:
            return list(map(work, numbers))
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            return list(threads.map(work, numbers))

    def _shape_or_fault(self, number: int) -> Shape | str:
        try:
            return shape_of(as_shown(self._open(number)))
        except UnidentifiedImageError:
            cause = "it does not start as an image does"
        except Exception as error:  # Pillow's decoders raise errors of many classes
            cause = str(error).rstrip(".")
        return f"{self._paths[number]} is unreadable ({cause})"

    def _pixels(self, shape: Shape, number: int) -> NDArray[Any]:
        image, side = self._open(number), max(shape[1:])
        image.draft(None, (side, side))  # a large JPEG is decoded at a fraction of its size
        return fitted(as_shown(image), shape)

    def _open(self, number: int) -> Image.Image:
        data = _bytes(path := self._paths[number])
        if fingerprint(data) != self.fingerprints[number]:
            raise MismatchError(f"{path} has changed since it was first read. Start again.")
        Image.init()
        return Image.open(BytesIO(data), formats=sorted(_FORMATS & Image.OPEN.keys()))


def _bytes(path: Path) -> bytes:
    try:
        if not path.is_file():
            cause = "it is gone, a broken link or no plain file"
        elif path.stat().st_size > MAX_FILE_BYTES:
            cause = f"it is past the limit of {MAX_FILE_BYTES:,} bytes"
        else:
            return path.read_bytes()
    except OSError as error:
        cause = str(error.strerror)
    raise UnreadableError(f"{path} is unreadable ({cause}). Replace or remove it.")
