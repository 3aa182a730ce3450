"""torchvision's classifiers."""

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

from slimgate.core.base.downloads import download_failure
from slimgate.core.base.errors import InputError
from slimgate.core.models.libraries.hub import Listing, crop_share

PREFIX = "torchvision:"


def build(name: str, args: dict[str, Any]) -> nn.Module:
    if refused := sorted({"pretrained", "weights"}.intersection(args)):
        raise InputError(f"{refused[0]} is not an argument of the architecture {name}.")
    return torchvision.models.get_model(_checked(name), **args)


def list_named(name: str, pretrained: bool) -> Listing:
    weights = torchvision.models.get_model_weights(_checked(name))["DEFAULT"]
    transform = weights.transforms()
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


def current_name(key: str) -> str:
    """The published DenseNets have `norm.1` where the model has `norm1`."""
    return re.sub(r"(denselayer\d+\.(?:norm|conv))\.([12])\.", r"\1\2.", key)


def drop_version_checks(model: nn.Module) -> None:
    """MNASNet refuses weights that come without PyTorch's own metadata, as those of safetensors do."""
    for layer in model.modules():
        if isinstance(layer, torchvision.models.MNASNet):
            layer._load_from_state_dict = MethodType(nn.Module._load_from_state_dict, layer)


def _checked(name: str) -> str:
    known = torchvision.models.list_models(torchvision.models)
    if name not in known:
        close = difflib.get_close_matches(name, known, n=1)
        raise InputError(
            f"torchvision has no classifier named {name}." + (f" Did you mean {close[0]}?" if close else "")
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
