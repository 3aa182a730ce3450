"""How an image model of transformers takes its input.

Serving has no transformers, so it repeats the processor's steps from a few numbers. Many processors do more than
their settings say, so those numbers are read from what the processor makes of plain test images.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from slimgate.core.base.errors import InputError
from slimgate.core.models.libraries.hub import crop_share, fetch

# transformers 5 saves the image processor of a model such as CLIP inside the settings of its whole processor.
FILES = ("preprocessor_config.json", "processor_config.json")
_UNCROPPED_FROM = 384  # ConvNeXt's image processor, which ResNets use too, squashes from this size on.
_WIDE, _TALL = (96, 48), (40, 60)


def load_image_processor(library: Any, folder: Path, **options: Any) -> Any:
    return library.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False, **options)


def read_image_processor(library: Any, repository: str | Path) -> dict[str, Any]:
    """The settings of a `Listing`'s preprocessing."""
    with reading_processor(library, repository) as processor:
        return _geometry(processor) | colours(processor)


@contextmanager
def reading_processor(library: Any, repository: str | Path) -> Iterator[Any]:
    path = fetch(repository, *FILES)
    with suppress(InputError):
        fetch(repository, FILES[1])  # Where a repository has both files, the library prefers this one.
    try:
        yield load_image_processor(library, path.parent)
    except (AttributeError, OSError, TypeError, ValueError) as error:
        raise InputError(f"slimgate cannot follow the preprocessing in {path}: {error}") from error


def processed(processor: Any, size: tuple[int, int], colour: str = "black", **options: Any) -> np.ndarray:
    """Gives what the processor makes of an image in one colour, as (channel, row, column)."""
    mean = getattr(processor, "image_mean", None)
    mode = "L" if isinstance(mean, list | tuple) and len(mean) == 1 else "RGB"
    pixels = processor(Image.new(mode, size, colour), return_tensors="pt", **options)["pixel_values"][0]
    return pixels.double().numpy()


def _geometry(processor: Any) -> dict[str, Any]:
    shapes = {processed(processor, size).shape for size in (_WIDE, _TALL)}
    channels, size, width = shapes.pop()
    if shapes or size != width:
        raise ValueError("its images are not squares of one size")

    if type(processor).__name__.startswith("ConvNext") and size < _UNCROPPED_FROM:
        side, squashes = int(size / processor.crop_pct), False  # It crops as a part of its resizing.
    else:
        wide, tall = (processed(processor, probe, do_center_crop=False).shape[1:] for probe in (_WIDE, _TALL))
        side, squashes = wide[0], wide[0] == wide[1]
        if tall[1] != side:
            raise ValueError("it does not resize its images to one side")
    is_cropped = not squashes or side != size
    return {
        "input_size": [channels, size, size],
        "crop_pct": crop_share(size, side),
        "crop_mode": "squash" if squashes else "center",
        "crop_rounding": "down" if is_cropped else "nearest",
        "interpolation": Image.Resampling(processor.resample).name.lower(),
    }


def colours(processor: Any) -> dict[str, Any]:
    """Whatever it scales, shifts and divides by comes to one mean and one deviation for each channel."""

    def middle(colour: str) -> np.ndarray:
        pixels = processed(processor, _WIDE, colour)
        return pixels[:, pixels.shape[1] // 2, pixels.shape[2] // 2]

    black, white, red = middle("black"), middle("white"), middle("red")
    std = 1 / (white - black)
    return {
        "mean": _tidied(-black * std),
        "std": _tidied(std),
        "channel_order": "rgb" if np.abs(red - black).argmax() == 0 else "bgr",
    }


def _tidied(values: np.ndarray) -> list[float]:
    """The processor computes in fp32, so the digits after the sixth are noise."""
    return [float(f"{value:.6g}") + 0.0 for value in values]
