"""How a detector or a segmenter of transformers takes a photo, read from what its processor makes of test images."""

from pathlib import Path
from typing import Any

from slimgate.core.models.libraries.processors import colours, processed, reading_processor
from slimgate.core.serving.placement import place

_PROBES = ((97, 53), (41, 60), (200, 31))
_MULTIPLES = (1, 16, 32)


def read_photo_processor(library: Any, repository: str | Path) -> dict[str, Any]:
    """The settings of a `Listing`'s preprocessing. They have no `resize` if the processor crops or pads."""
    with reading_processor(library, repository) as processor:
        # Older checkpoints have the second name.
        first_value = int(any(getattr(processor, key, False) for key in ("do_reduce_labels", "reduce_labels")))
        method = {"interpolation": "bicubic" if processor.resample == 3 else "bilinear"}
        return colours(processor) | _geometry(processor) | method | {"first_value": first_value}


def _geometry(processor: Any) -> dict[str, Any]:
    white = [processed(processor, probe, "white") for probe in _PROBES]
    is_padded = any(abs(pixels - pixels[:, :1, :1]).max() > 1e-4 for pixels in white)
    if is_padded or getattr(processor, "do_center_crop", False):
        return {}
    sizes = [pixels.shape[:0:-1] for pixels in white]
    if len(set(sizes)) == 1:
        width, height = sizes[0]
        return {"resize": "stretch", "image_size": min(width, height), "height": height, "width": width}
    shortest, longest = (dict(processor.size).get(key) for key in ("shortest_edge", "longest_edge"))
    for multiple in _MULTIPLES if shortest and longest else ():
        found = {"resize": "short-side", "image_size": shortest, "longest_side": longest, "multiple": multiple}
        rules = found | {"rounding": "transformers", "padding": None, "height": 0, "width": 0}
        if [place(probe, rules).canvas for probe in _PROBES] == sizes:
            return found
    return {}
