"""Images of any size and mode, brought to one shape."""

from collections.abc import Sequence
from statistics import median_low
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from limpet.errors import UnreadableError
from limpet.lab.data.lazy import Shape

_LARGEST_KEPT_SIDE = 256
_LARGEST_CHOSEN_SIDE = 224


def as_shown(image: Image.Image) -> Image.Image:
    """Upright and on white, in the mode L, RGB or F, with values from 0 to 255."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # converting these would clip them at 255
        values = np.asarray(image, np.float32)
        if image.mode == "F" or not 0 <= values.min() <= values.max() < 2**16:
            raise UnreadableError("its pixels have no fixed range, as 8 or 16 bits have")
        return Image.fromarray(values / 257)
    mode = "L" if Image.getmodebase(image.mode) == "L" else "RGB"
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert(mode)


def shape_of(image: Image.Image) -> Shape:
    return len(image.getbands()), image.height, image.width


def common_shape(shapes: Sequence[Shape], size: tuple[int, int] | None) -> Shape:
    """In colour if any image is. Without `size`, one that few images must be enlarged to."""
    channels = max(shape[0] for shape in shapes)
    if size is not None:
        return channels, *size
    first, *others = {shape[1:] for shape in shapes}
    if not others and max(first) <= _LARGEST_KEPT_SIDE:
        return channels, *first
    side = min(median_low(min(shape[1:]) for shape in shapes), _LARGEST_CHOSEN_SIDE)
    return channels, side, side


def fitted(image: Image.Image, shape: Shape) -> NDArray[Any]:
    """The middle of an image that is `as_shown`, scaled without distortion, channels first."""
    _, height, width = shape
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
    return np.broadcast_to(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1), shape)
