"""timm's models, by name or as saved for the Hub."""

import difflib
from pathlib import Path
from typing import Any

import timm
from torch import nn

from slimgate.core.base.errors import InputError
from slimgate.core.models.libraries.hub import Listing, fetch_weights

_PREPROCESSING_KEYS = ("input_size", "crop_pct", "crop_mode", "interpolation", "mean", "std")
# timm's factory takes these too, and would read files or the network for them.
_FACTORY_ARGUMENTS = frozenset(
    {"cache_dir", "checkpoint_path", "pretrained", "pretrained_cfg", "pretrained_cfg_overlay"}
)


def build(name: str, args: dict[str, Any]) -> nn.Module:
    if not timm.is_model(name) or ":" in name:
        raise InputError(f"timm has no architecture named {name}.")
    if refused := sorted(_FACTORY_ARGUMENTS.intersection(args)):
        raise InputError(f"{refused[0]} is not an argument of the architecture {name}.")
    return timm.create_model(name, **args)


def list_named(name: str, pretrained: bool) -> Listing:
    try:
        settings = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError:
        settings = None
    if settings is None:
        close = difflib.get_close_matches(name, timm.list_pretrained() + timm.list_models(), n=1)
        raise InputError(f"timm has no model named {name}." + (f" Did you mean {close[0]}?" if close else ""))
    if pretrained and not settings.hf_hub_id:
        raise InputError(f"timm has no pretrained weights for {name}; set model.pretrained=false to train it.")
    weights = fetch_weights(str(settings.hf_hub_id)) if pretrained else None
    # The tag stays in the name, because some tags change the input size or the number of classes.
    return list_saved({"architecture": name, "pretrained_cfg": settings.to_dict()}, weights)


def list_saved(config: dict[str, Any], weights: Path | None) -> Listing:
    settings = config.get("pretrained_cfg", config)
    is_backbone = weights and config.get("num_classes", settings.get("num_classes")) == 0
    return Listing(
        config["architecture"],
        config.get("model_args", {}) | ({"num_classes": 0} if is_backbone else {}),
        {key: settings[key] for key in _PREPROCESSING_KEYS if key in settings},
        config.get("label_names") or settings.get("label_names"),
        weights,
    )
