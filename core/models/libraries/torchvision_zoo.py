"""torchvision's classifiers, segmenters and single-stage detectors."""

import difflib
import re
from http.client import HTTPException
from pathlib import Path
from types import MethodType
from typing import Any
from urllib.parse import urlparse

import torch
import torchvision
from torch import nn
from torchvision.models import detection, segmentation

from slimgate.core.base.downloads import download_failure
from slimgate.core.base.errors import InputError
from slimgate.core.models.libraries.hub import DETECTION, SEGMENTATION, Listing, crop_share
from slimgate.core.structure.dense.models import SINGLE_STAGE

PREFIX = "torchvision:"
_DETECTORS = torchvision.models.list_models(detection, exclude="*rcnn*")
_SEGMENTERS = torchvision.models.list_models(segmentation)
_EPSILON = "batchnorm_eps"


def build(name: str, args: dict[str, Any]) -> nn.Module:
    if refused := sorted({"pretrained", "weights"}.intersection(args)):
        raise InputError(f"{refused[0]} is not an argument of the architecture {name}.")
    if _checked(name) not in (*_DETECTORS, *_SEGMENTERS):
        return torchvision.models.get_model(name, **args)
    model = torchvision.models.get_model(name, weights_backbone=None, **_without(args, _EPSILON))
    for norm in (layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d) and _EPSILON in args):
        norm.eps = args[_EPSILON]
    return model


def _without(args: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in args.items() if name != key}


def list_named(name: str, pretrained: bool) -> Listing:
    weights = torchvision.models.get_model_weights(_checked(name))["DEFAULT"]
    transform = weights.transforms()
    if name in (*_DETECTORS, *_SEGMENTERS):
        return _list_dense(name, weights, pretrained)
    (crop,), (resize,) = transform.crop_size, transform.resize_size
    preprocessing = {
        "input_size": [3, crop, crop],
        "crop_pct": crop_share(crop, resize),
        "interpolation": transform.interpolation.value,
        "mean": transform.mean,
        "std": transform.std,
    }
    # torchvision sets these itself whenever it loads its own weights.
    args = (
        {"transform_input": True, "init_weights": False} if pretrained and name in ("googlenet", "inception_v3") else {}
    )
    return Listing(name, args, preprocessing, weights=_download(weights) if pretrained else None)


def _list_dense(name: str, weights: Any, pretrained: bool) -> Listing:
    """The arguments are those that torchvision sets itself whenever it loads its own weights."""
    labels, path = weights.meta["categories"], _download(weights) if pretrained else None
    if name in _DETECTORS:  # These hold their preprocessing.
        args: dict[str, Any] = {_EPSILON: 1e-12} if pretrained and name == "retinanet_resnet50_fpn" else {}
        return Listing(name, args, labels=labels, weights=path, task=DETECTION)
    transform = weights.transforms()
    preprocessing = {"image_size": transform.resize_size[0], "mean": transform.mean, "std": transform.std}
    args = {"aux_loss": True} if pretrained and not name.startswith("lraspp") else {}
    return Listing(name, args, preprocessing, labels, path, task=SEGMENTATION)


def detector_settings(model: Any) -> dict[str, Any]:
    """How one of its detectors takes photos and picks its objects. Empty for any other module."""
    if isinstance(model, detection.generalized_rcnn.GeneralizedRCNN):
        raise InputError("A detector of two stages has no fixed candidates. slimgate takes those of a single stage.")
    if not isinstance(model, SINGLE_STAGE):
        return {}
    transform = model.transform
    objects = {"nms_iou": model.nms_thresh, "most": model.detections_per_img, "threshold": model.score_thresh}
    settings = {"mean": transform.image_mean, "std": transform.image_std, "antialias": False}
    settings["objects"] = objects | {"one_class_each": False, "clipping": "before_nms"}
    if transform.fixed_size:
        width, height = transform.fixed_size
        return settings | {"resize": "stretch", "image_size": min(width, height), "height": height, "width": width}
    sides = {"image_size": transform.min_size[-1], "longest_side": transform.max_size, "rounding": "torchvision"}
    return settings | sides | {"resize": "short-side", "multiple": transform.size_divisible, "padding": 0.0}


def current_name(key: str) -> str:
    """The published DenseNets have `norm.1` where the model has `norm1`."""
    return re.sub(r"(denselayer\d+\.(?:norm|conv))\.([12])\.", r"\1\2.", key)


def drop_version_checks(model: nn.Module) -> None:
    """MNASNet refuses weights that come without PyTorch's own metadata, as those of safetensors do."""
    for layer in model.modules():
        if isinstance(layer, torchvision.models.MNASNet):
            layer._load_from_state_dict = MethodType(nn.Module._load_from_state_dict, layer)


def _checked(name: str) -> str:
    known = [*torchvision.models.list_models(torchvision.models), *_DETECTORS, *_SEGMENTERS]
    if name not in known:
        close = difflib.get_close_matches(name, known, n=1)
        raise InputError(
            f"torchvision has no classifier, segmenter or single-stage detector named {name}."
            + (f" Did you mean {close[0]}?" if close else "")
        )
    return name


def _download(weights: Any) -> Path:
    path = Path(torch.hub.get_dir(), "checkpoints", Path(urlparse(weights.url).path).name)
    if not path.is_file():
        path.parent.mkdir(parents=True, exist_ok=True)
        digest = torch.hub.HASH_REGEX.search(path.name)
        try:
            torch.hub.download_url_to_file(weights.url, str(path), digest and digest[1], progress=False)
        except (HTTPException, OSError, RuntimeError) as error:
            raise download_failure(f"Cannot download {weights.url}", error) from error
    return path
