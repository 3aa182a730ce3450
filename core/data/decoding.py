"""Open the images of a data set."""

import warnings
from pathlib import Path

import numpy as np
import PIL
from PIL import Image

from slimgate.core.base.errors import InputError
from slimgate.core.base.hashing import hash_parts
from slimgate.core.base.progress import log
from slimgate.core.data.dataset import Sample
from slimgate.core.data.digits import DIGITS, read_digit
from slimgate.core.data.file_checks import FileKind, hash_sound_files
from slimgate.core.data.image_files import locate_image
from slimgate.core.serving.pixels import decode, has_16_bits

_TRIED_FOR_DEPTH = 500


def read_image_file(root: str, name: str) -> bytes:
    return read_digit(name) if root == DIGITS else Path(locate_image(root, name)).read_bytes()


def open_image(root: str, name: str, bit_depth: int = 16) -> Image.Image:
    try:
        return decode(read_image_file(root, name), bit_depth)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {name} of {root}: {getattr(error, 'strerror', None) or error}.") from error


def find_bit_depth(root: str, samples: list[Sample]) -> int:
    """Cameras and scanners put 10, 12 or 14 bits into 16. One dark image says nothing, so the brightest decides."""
    names = [x.name for x in samples if not x.name.lower().endswith((".jpg", ".jpeg"))] if root != DIGITS else []
    peaks = []
    for name in names[:: len(names) // _TRIED_FOR_DEPTH + 1]:
        with warnings.catch_warnings(action="ignore"), Image.open(locate_image(root, name)) as image:
            peaks += [int(np.asarray(image).max())] if has_16_bits(image, image.format) else []
    depth = next((bits for bits in (8, 10, 12, 14) if peaks and max(peaks) < 2**bits), 16)
    if depth < 16:
        log.warning("The 16-bit images reach only %d, so they are read as %d-bit data.", max(peaks), depth)
    return depth


def hash_images(root: str, samples: list[Sample], max_damaged: float) -> dict[Sample, str]:
    """Hashes the images that can be read."""
    if root == DIGITS:
        return {sample: hash_parts([read_digit(sample.name)]) for sample in samples}
    paths = {sample: locate_image(root, sample.name) for sample in samples}
    return hash_sound_files(root, paths, FileKind("images", decode, PIL.__version__), max_damaged)
