"""From a segmenter's logits to a mask of the photo's size."""

import colorsys
import io
from collections.abc import Iterator

import numpy as np
from PIL import Image

from slimgate.core.serving.placement import Placement

_PALETTE_SIZE = 256
_GOLDEN_RATIO = 0.618034  # Its multiples keep neighbouring classes far apart in hue.


def find_mask(logits: np.ndarray, placement: Placement) -> np.ndarray:
    """The class of each of the photo's pixels. The logits are (class, row, column), and cover the whole canvas."""
    width, height = placement.photo
    mask, best = np.zeros((height, width), np.uint16), np.full((height, width), -np.inf, np.float32)
    for number, plane in enumerate(_planes_in_photo(logits, placement)):
        mask[plane > best] = number
        np.maximum(best, plane, out=best)
    return mask


def _planes_in_photo(logits: np.ndarray, placement: Placement) -> Iterator[np.ndarray]:
    """Bilinear, and one class at a time, as all of them would take gigabytes for a large photo."""
    (width, height), (columns, rows) = placement.photo, placement.canvas
    if (width, height, rows, columns) == (placement.width, placement.height, *logits.shape[1:]):
        yield from logits[:, placement.top : placement.top + height, placement.left : placement.left + width]
        return
    above, below, down = _neighbours(height, placement.top, placement.height, logits.shape[1] / rows)
    before, after, across = _neighbours(width, placement.left, placement.width, logits.shape[2] / columns)
    for plane in logits:
        wide = plane[:, before] * (1 - across) + plane[:, after] * across
        yield wide[above] * (1 - down[:, None]) + wide[below] * down[:, None]


def _neighbours(pixels: int, start: int, length: int, cells: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Along one side: the two cells of logits around each pixel of the photo, and the weight of the second.

    The photo covers `length` pixels of the canvas from `start`, and each of those is so many `cells`.
    """
    first, last = int(start * cells), int(np.ceil((start + length) * cells - 1e-6)) - 1
    places = ((start + (np.arange(pixels) + 0.5) * length / pixels) * cells - 0.5).clip(first, last)
    lower = places.astype(int)
    return lower, np.minimum(lower + 1, last), (places - lower).astype(np.float32)


def colour_of(number: int) -> tuple[int, int, int]:
    red, green, blue = colorsys.hsv_to_rgb(number * _GOLDEN_RATIO % 1, 0.8, 1 - number % 3 / 5)
    return round(255 * red), round(255 * green), round(255 * blue)


def as_png(mask: np.ndarray, classes: int) -> bytes:
    """Its values are the classes' numbers. It has a palette to show them, or 16 bits where that is too small."""
    image, file = Image.fromarray(mask if classes > _PALETTE_SIZE else mask.astype(np.uint8)), io.BytesIO()
    if classes <= _PALETTE_SIZE:
        image.putpalette([level for number in range(classes) for level in colour_of(number)])
    image.save(file, "PNG")
    return file.getvalue()
