"""Image classifiers of Hugging Face's transformers library. A repository's own code is never run."""

import functools
import statistics
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from timm.data import ImageNetInfo
from torch import nn

from slimgate.core.errors import InputError
from slimgate.core.models.hub import fetch
from slimgate.core.models.listing import Listing

_NOT_ARCHITECTURE = frozenset(
    {"attn_implementation", "auto_map", "dtype", "id2label", "label2id", "model_type", "torch_dtype"}
)
_UNCROPPED_FROM = 384  # ConvNeXt's image processor, which ResNets use too, squashes from this size on.


class LogitsOnly(nn.Module):
    """Gives the model the call that all others have: images in, logits out."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.model(pixel_values=images, return_dict=True).logits


def build(name: str, args: dict[str, Any]) -> nn.Module:
    library = _transformers()
    config = library.AutoConfig.for_model(_checked(name), **_architecture(args))
    return LogitsOnly(library.AutoModelForImageClassification.from_config(config, trust_remote_code=False))


def list_saved(repository: str | Path, config: dict[str, Any]) -> Listing:
    name = _checked(config["model_type"])
    named = {int(output): label for output, label in config.get("id2label", {}).items()}
    labels = [named[output] for output in sorted(named)]
    args = _architecture(config) | ({"num_labels": len(labels)} if labels else {})
    unnamed = all(label.startswith("LABEL_") for label in labels) or _is_imagenet(labels)
    preprocessing = _preprocessing(fetch(repository, "preprocessor_config.json"))
    return Listing(name, args, preprocessing, None if unnamed else labels)


def read_weights(weights: Path) -> dict[str, torch.Tensor]:
    """Through the library, which renames the tensors of older checkpoints."""
    model, info = _transformers().AutoModelForImageClassification.from_pretrained(
        weights.parent, dtype=torch.float32, local_files_only=True, trust_remote_code=False, output_loading_info=True
    )
    return {f"model.{key}": tensor for key, tensor in model.state_dict().items() if key not in info["missing_keys"]}


def _architecture(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in _NOT_ARCHITECTURE and not key.startswith("_")}


def _checked(model_type: str) -> str:
    known = _transformers().models.auto.modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
    if model_type not in known:
        raise InputError(f"Models of the type {model_type} do not classify images, and slimgate prunes no others.")
    return model_type


def _is_imagenet(labels: list[str]) -> bool:
    """ImageNet's own vocabulary is better: it knows WordNet ids, and tells the two cranes apart."""
    usual = ImageNetInfo().label_descriptions()
    return len(labels) == len(usual) and statistics.fmean(map(str.__eq__, labels, usual)) > 0.9


def _preprocessing(path: Path) -> dict[str, Any]:
    try:
        processor = _transformers().AutoImageProcessor.from_pretrained(path.parent, trust_remote_code=False)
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


@functools.cache
def _transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise InputError(
            "This model needs transformers: in slimgate's folder, pip install '.[transformers]'."
        ) from error
    transformers.utils.logging.disable_progress_bar()
    return transformers
