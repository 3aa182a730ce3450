"""Segmenters that segmentation_models_pytorch has saved with `save_pretrained`."""

from pathlib import Path
from typing import Any

from torch import nn

from slimgate.core.base.errors import InputError, needs_extra
from slimgate.core.models.libraries.hub import SEGMENTATION, Listing

CLASS_KEY = "_model_class"  # This key stands in the model's config.json.


def library() -> Any:
    with needs_extra("smp"):
        import segmentation_models_pytorch
    return segmentation_models_pytorch


def build(name: str, args: dict[str, Any]) -> nn.Module:
    kind = getattr(library(), name, None)
    if not (isinstance(kind, type) and issubclass(kind, library().base.SegmentationModel)):
        raise InputError(f"segmentation_models_pytorch has no model named {name}.")
    return kind(**args | {"encoder_weights": None})


def list_saved(config: dict[str, Any], weights: Path | None) -> Listing:
    args = {key: value for key, value in config.items() if not key.startswith("_")}
    return Listing(config[CLASS_KEY], args, _encoder_colours(args), weights=weights, task=SEGMENTATION)


def _encoder_colours(args: dict[str, Any]) -> dict[str, Any]:
    """The folder does not say how its training scaled the pixels. That is usually as its encoder was pretrained."""
    if not args.get("encoder_weights") or args.get("in_channels", 3) != 3:
        return {}
    try:
        found = library().encoders.get_preprocessing_params(args["encoder_name"], args["encoder_weights"])
    except Exception:  # It may ask the Hub. Without an answer, the run asks for model.mean and model.std.
        return {}
    top = found["input_range"][1]
    colours = {key: [value / top for value in found[key]] for key in ("mean", "std")}
    return colours | {"channel_order": found["input_space"].lower()}
