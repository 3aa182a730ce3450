"""From the bytes of an image to its pixels, as a viewer would show them."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from slimgate.core.base.errors import InputError
from slimgate.core.data.digits import DIGITS, read_digit
from slimgate.core.data.image_files import locate_image

MOST_PIXELS = 150_000_000


def open_image(root: str, name: str) -> Image.Image:
    try:
        return decode(read_digit(name) if root == DIGITS else Path(locate_image(root, name)).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {name} of {root}: {getattr(error, 'strerror', None) or error}.") from error


def decode(content: bytes) -> Image.Image:
    """Raises a ValueError that gives the cause."""
    try:
        image = Image.open(io.BytesIO(content))
        if image.width * image.height > MOST_PIXELS:
            raise Image.DecompressionBombError
        return _eight_bits(ImageOps.exif_transpose(image), image.format)
    except Image.DecompressionBombError:
        raise ValueError(f"it has over {MOST_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise ValueError("it is no image" if content else "it is empty") from None
    except (OSError, SyntaxError, EOFError) as error:
        raise ValueError(str(error)) from error


def _eight_bits(image: Image.Image, form: str | None) -> Image.Image:
    # Pillow's own conversion clips at 255 and would turn the picture white.
    if image.mode.startswith("I;16") or (image.mode == "I" and form in ("PNG", "PPM")):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit pixels have no known range")
    if image.has_transparency_data:
        # What lies under a transparent pixel is arbitrary, and often the black of the drawing itself.
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
