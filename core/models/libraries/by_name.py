"""A model that is named, and not saved: one of timm or torchvision, or the user's own by its import path."""

from pathlib import Path
from typing import Literal

from slimgate.core.models.libraries import timm_zoo, torchvision_zoo
from slimgate.core.models.libraries.hub import Listing


def bare_name(model_id: str) -> str:
    return model_id.removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("timm/")


def is_named_in_timm(model_id: str) -> bool:
    """Of a model of timm: whether its settings are those in timm's own list, and not those of a saved folder."""
    return "/" not in bare_name(model_id) and not Path(model_id).expanduser().is_dir()


def list_named(name: str, pretrained: bool) -> tuple[Literal["timm", "torchvision", "python"], Listing]:
    if name.startswith(torchvision_zoo.PREFIX):
        return "torchvision", torchvision_zoo.list_named(name.removeprefix(torchvision_zoo.PREFIX), pretrained)
    if ":" not in name:
        return "timm", timm_zoo.list_named(name, pretrained)
    return "python", Listing(name)
