"""A labelled box, and the text under which a sample's `truth` holds it."""

import math
import re
import warnings
from pathlib import Path
from typing import NamedTuple, Self

from PIL import ExifTags, Image

from slimgate.core.base.errors import InputError

_WRITTEN = re.compile(r"(.*) \((\S+), (\S+), (\S+), (\S+)\)( ignored)?", re.DOTALL)
_TURNED = (5, 6, 7, 8)  # The orientations of EXIF that swap the sides.
_FAR_OUTSIDE = 0.5  # This is a share of the photo's side.


class Box(NamedTuple):
    label: str
    corners: tuple[float, ...]  # x0, y0, x1 and y1 as shares of the photo's sides, which leaves every IoU as it is.
    is_ignored: bool = False  # A crowd, or one that is marked as difficult. Finding it is neither right nor wrong.

    @classmethod
    def checked(cls, label: str, corners: tuple[float, ...], is_ignored: bool, where: str) -> Self:
        x0, y0, x1, y1 = corners
        if not all(map(math.isfinite, corners)) or x1 < x0 or y1 < y0:
            raise InputError(f"{where} has a box of {label} that ends before it begins.")
        if min(corners) < -_FAR_OUTSIDE or max(corners) > 1 + _FAR_OUTSIDE:
            raise InputError(f"{where} has a box of {label} that lies far outside its photo. Check its units.")
        return cls(label, corners, is_ignored)

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _WRITTEN.fullmatch(text)
        assert match is not None
        label, *corners, mark = match.groups()
        return cls(label, tuple(map(float, corners)), bool(mark))

    def __str__(self) -> str:
        corners = ", ".join(f"{corner:.5g}" for corner in self.corners)
        return f"{self.label} ({corners})" + (" ignored" if self.is_ignored else "")


def annotated_size(photo: Path, stated: tuple[float, float], where: str) -> tuple[float, float]:
    """The size in whose pixels the boxes are given. That is the stated one, so photos may have been resized since."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(photo) as image:
            is_turned = image.getexif().get(ExifTags.Base.Orientation) in _TURNED
            width, height = image.size[::-1] if is_turned else image.size
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):  # It is named later, with all such.
        return stated if all(stated) else (math.inf, math.inf)
    if not all(stated):
        return width, height
    if (stated[0] - stated[1]) * (width - height) < 0 and abs(width / height - stated[1] / stated[0]) < 0.02:
        raise InputError(
            f"{where} says that {photo.name} is {stated[0]:g} by {stated[1]:g} pixels, and it is shown as {width} "
            f"by {height}, so its labels would lie elsewhere. Remove its EXIF rotation, or label it as it is shown."
        )
    return stated
