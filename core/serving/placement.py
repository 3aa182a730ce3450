"""Where a whole photo lies in a detector's or a segmenter's input, and the pixels of that input."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image


class Placement(NamedTuple):
    """The photo is resized to `width` by `height`, and lies at `left` and `top` on the canvas that the model reads."""

    photo: tuple[int, int]  # This and the canvas are a width and a height.
    canvas: tuple[int, int]
    left: int
    top: int
    width: int
    height: int


def place(photo: tuple[int, int], rules: Mapping[str, Any]) -> Placement:
    """`rules` are the manifest's preprocessing. Each library rounds in its own way, and a pixel changes an answer."""
    frame = rules["width"], rules["height"]
    if rules["resize"] == "stretch":
        return Placement(photo, frame, 0, 0, *frame)
    if rules["resize"] == "letterbox":
        scale = min(room / length for room, length in zip(frame, photo, strict=True))
        width, height = (max(1, round(scale * length)) for length in photo)
        return Placement(photo, frame, (frame[0] - width) // 2, (frame[1] - height) // 2, width, height)

    multiple, (width, height) = rules["multiple"], _by_short_side(photo, rules)
    if rules["padding"] is None:
        width, height = (max(multiple, length - length % multiple) for length in (width, height))
    canvas = math.ceil(width / multiple) * multiple, math.ceil(height / multiple) * multiple
    return Placement(photo, canvas, 0, 0, width, height)


def _by_short_side(photo: tuple[int, int], rules: Mapping[str, Any]) -> tuple[int, int]:
    short, long = sorted(photo)
    if rules["rounding"] == "torchvision":
        scale = min(rules["image_size"] / short, rules["longest_side"] / long)
        new_short, new_long = int(short * scale), int(long * scale)
    else:
        is_too_long = long / short * rules["image_size"] > rules["longest_side"]
        exact = rules["longest_side"] * short / long if is_too_long else rules["image_size"]
        new_short = round(exact)
        new_long = long if new_short == short else int(exact * long / short)
    new_short = max(1, new_short)
    return (new_long, new_short) if photo[0] >= photo[1] else (new_short, new_long)


def resized(
    photo: Image.Image, size: tuple[int, int], rules: Mapping[str, Any], box: tuple[float, ...] | None = None
) -> np.ndarray:
    """The part of the photo in `box`, or all of it, as normalised (channel, row, column)."""
    mode = "L" if len(rules["mean"]) == 1 else "RGB"
    photo = photo if photo.mode == mode else photo.convert(mode)
    method, region = Image.Resampling[rules["interpolation"].upper()], box or (0, 0, *photo.size)
    if rules["antialias"]:
        photo = photo.resize(size, method, region)  # type: ignore[arg-type]
    else:  # Pillow's `resize` always averages over the pixels that it skips, and its `transform` never does.
        photo = photo.transform(size, Image.Transform.EXTENT, region, method)
    pixels = np.atleast_3d(np.asarray(photo)).transpose(2, 0, 1).astype(np.float32, order="C") / 255
    if rules["channel_order"] == "bgr":
        pixels = pixels[::-1]
    mean, std = (np.array(rules[key], np.float32)[:, None, None] for key in ("mean", "std"))
    return (pixels - mean) / std


def on_canvas(photo: Image.Image, placement: Placement, rules: Mapping[str, Any]) -> np.ndarray:
    _, (columns, rows), left, top, width, height = placement
    canvas = np.full((len(rules["mean"]), rows, columns), rules["padding"] or 0, np.float32)
    canvas[:, top : top + height, left : left + width] = resized(photo, (width, height), rules)
    return canvas
