"""scikit-learn's handwritten digits (UCI optical recognition set), as a source that needs no download."""

import functools
import io

import numpy as np
from PIL import Image

from slimgate.core.data.dataset import Sample

DIGITS = "sklearn:digits"
_DARKEST = 16


def list_digits() -> list[Sample]:
    return [Sample(str(index), str(label)) for index, label in enumerate(_load()[1])]


def read_digit(name: str) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray((_load()[0][int(name)] * 255 / _DARKEST).astype(np.uint8)).save(buffer, format="BMP")
    return buffer.getvalue()


@functools.cache
def _load() -> tuple[np.ndarray, np.ndarray]:
    from sklearn.datasets import load_digits  # A second of import time that other sources do not need.

    digits = load_digits()
    return digits.images, digits.target
