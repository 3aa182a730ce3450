"""From the bytes of an image to its pixels, as a viewer would show them and at a model's size."""

import io
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageOps

MOST_PIXELS = 150_000_000
LONGEST_STRIP = 16  # A strip's length is counted in its short sides.


def decode(content: bytes, bit_depth: int = 16) -> Image.Image:
    """Raises a ValueError that gives the cause."""
    try:
        image = Image.open(io.BytesIO(content))
        if image.width * image.height > MOST_PIXELS:
            raise Image.DecompressionBombError
        return _eight_bits(ImageOps.exif_transpose(image), image.format, bit_depth)
    except Image.DecompressionBombError:
        raise ValueError(f"it has over {MOST_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise ValueError("it is no image" if content else "it is empty") from None
    except (OSError, SyntaxError, EOFError) as error:
        raise ValueError(str(error)) from error


def has_16_bits(image: Image.Image, form: str | None) -> bool:
    return image.mode.startswith("I;16") or (image.mode == "I" and form in ("PNG", "PPM"))


def _eight_bits(image: Image.Image, form: str | None, bit_depth: int) -> Image.Image:
    # Pillow's own conversion clips at 255 and would turn the picture white.
    if has_16_bits(image, form):
        return Image.fromarray((np.asarray(image) >> bit_depth - 8).clip(max=255).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit pixels have no known range")
    if image.has_transparency_data:
        # What lies under a transparent pixel is arbitrary, and often the black of the drawing itself.
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def resize(image: Image.Image, rules: Mapping[str, Any]) -> Image.Image:
    """`rules` are the manifest's preprocessing."""
    side, mode = math.floor(rules["image_size"] / rules["crop_pct"]), "L" if len(rules["mean"]) == 1 else "RGB"
    image = image if image.mode == mode else image.convert(mode)
    if rules.get("channel_order") == "bgr":
        image = Image.merge(mode, image.split()[::-1])
    method = Image.Resampling[rules["interpolation"].removesuffix("-exact").upper()]
    if rules["crop_mode"] == "squash":
        return image.resize((side, side), method)
    if max(image.size) > LONGEST_STRIP * min(image.size):
        return _middle_of_strip(image, side, method)
    width, height = (int(side * length / min(image.size)) for length in image.size)
    return image.resize((width, height), method)


def _middle_of_strip(image: Image.Image, side: int, method: Image.Resampling) -> Image.Image:
    """The middle of what a whole resize gives, which for an image of one row would take gigabytes."""
    length, whole = max(image.size), int(side * max(image.size) / min(image.size))
    margin = (whole - LONGEST_STRIP * side) // 4 * 2  # Even, so that the centre crop rounds the same way.
    start, stop, kept = margin * length / whole, (whole - margin) * length / whole, whole - 2 * margin
    if image.width > image.height:
        return image.resize((kept, side), method, (start, 0, stop, image.height))
    return image.resize((side, kept), method, (0, start, image.width, stop))


def crop_start(length: int, rules: Mapping[str, Any]) -> int:
    """Where the centre crop begins, along a side of the resized image that has this length."""
    spare = length - rules["image_size"]
    if spare < 0:  # A model whose crop is larger than its resize gets black around the image.
        return -(-spare // 2)
    return spare // 2 if rules.get("crop_rounding") == "down" else round(spare / 2)


def prepare(content: bytes, rules: Mapping[str, Any]) -> np.ndarray:
    """Turns an image file into the model's input, as (channel, row, column)."""
    image, size = resize(decode(content, rules.get("bit_depth", 16)), rules), rules["image_size"]
    left, top = (crop_start(length, rules) for length in image.size)
    pixels = np.atleast_3d(np.asarray(image.crop((left, top, left + size, top + size)))).transpose(2, 0, 1)
    mean, std = (np.array(rules[key], np.float32)[:, None, None] for key in ("mean", "std"))
    return (pixels.astype(np.float32, order="C") / 255 - mean) / std
