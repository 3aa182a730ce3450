"""How an image model of transformers takes its input."""

from pathlib import Path
from typing import Any

from PIL import Image

from slimgate.core.base.errors import InputError

_UNCROPPED_FROM = 384  # ConvNeXt's image processor, which ResNets use too, squashes from this size on.


def read_image_processor(library: Any, path: Path) -> dict[str, Any]:
    try:
        processor = library.AutoImageProcessor.from_pretrained(path.parent, trust_remote_code=False)
        side, square = processor.size.get("shortest_edge"), processor.size.get("height")
        size, crop_pct = side or square, getattr(processor, "crop_pct", None)
        squash = side is None or (crop_pct is not None and size >= _UNCROPPED_FROM)
        if squash:
            crop_pct = None
        if getattr(processor, "do_center_crop", None):
            size, crop_pct = processor.crop_size["height"], processor.crop_size["height"] / size
        scale = 255 * (processor.rescale_factor if processor.do_rescale else 1)
        mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else ([0] * 3, [1] * 3)
        unusual = [
            key for key in ("do_flip_channel_order", "rescale_offset", "include_top") if getattr(processor, key, 0)
        ]
        if unusual or (square and square != processor.size["width"]) or not (squash or crop_pct):
            raise ValueError(unusual[0] if unusual else "its images are not square")
        return {
            "input_size": [len(mean), size, size],
            "crop_pct": crop_pct or 1.0,
            "crop_mode": "squash" if squash else "center",
            "interpolation": Image.Resampling(processor.resample).name.lower(),
            "mean": [value / scale for value in mean],
            "std": [value / scale for value in std],
        }
    except (AttributeError, OSError, TypeError, ValueError) as error:
        raise InputError(f"slimgate cannot follow the preprocessing in {path}: {error}") from error
