"""Show an answer's objects or its mask on the photo."""

import base64
import io
import zlib
from collections import Counter

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from slimgate.core.serving.masks import colour_of
from slimgate.core.serving.served import Answer

_NAMED = 5  # Classes, in a summary.


def draw(photo: Image.Image, answer: Answer, longest_side: int | None = None) -> Image.Image:
    picture = photo.convert("RGB")
    if longest_side:
        picture.thumbnail((longest_side, longest_side))
    if "mask" in answer:
        return _with_mask(picture, answer)
    return _with_objects(picture, answer, picture.width / photo.width)


def summarise(answer: Answer) -> str:
    if "mask" in answer:
        return ", ".join(f"{found['label']} {found['share']:.0%}" for found in answer["classes"][:_NAMED])
    counts = Counter(found["label"] for found in answer["objects"])
    return ", ".join(f"{count} {label}" for label, count in counts.most_common()) or "(no object)"


def _with_mask(picture: Image.Image, answer: Answer) -> Image.Image:
    mask = Image.open(io.BytesIO(base64.b64decode(answer["mask"])))
    values = np.asarray(mask.resize(picture.size, Image.Resampling.NEAREST))
    colours = np.array([colour_of(number) for number in range(int(values.max()) + 1)], np.uint8)
    return Image.blend(picture, Image.fromarray(colours[values]), 0.5)


def _with_objects(picture: Image.Image, answer: Answer, scale: float) -> Image.Image:
    pen, size = ImageDraw.Draw(picture), max(11, max(picture.size) // 45)
    font = ImageFont.load_default(size)
    for found in reversed(answer["objects"]):  # The likeliest comes to lie on top.
        x0, y0, x1, y1 = (scale * corner for corner in found["box"])
        colour = colour_of(zlib.crc32(found["label"].encode()) % 997)
        pen.rectangle((x0, y0, max(x0, x1), max(y0, y1)), outline=colour, width=size // 5)
        caption, corner = f"{found['label']} {found['score']:.0%}", (max(0, x0), max(0, y0 - size))
        pen.rectangle(pen.textbbox(corner, caption, font), fill=colour)
        pen.text(corner, caption, "black", font)
    return picture
