"""A detector that Ultralytics has saved. Its licence keeps that package out of slimgate's own dependencies."""

import importlib
import os
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from slimgate.core.base.errors import InputError, first_line
from slimgate.core.models.libraries.hub import DETECTION, Listing

NAME = "ultralytics"
_MODELS, _DETECTOR = "ultralytics.nn.tasks.", "DetectionModel"
_GREY = 114 / 255


class _Unread:
    """Stands in for what a checkpoint holds beside its layers, such as the training's loss."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


def library() -> Any:
    os.environ.setdefault("YOLO_OFFLINE", "true")  # Or it contacts the internet as soon as it is imported.
    try:
        importlib.import_module(_MODELS.rstrip("."))  # The package itself leaves its layers unloaded.
        return importlib.import_module(NAME)
    except ModuleNotFoundError as error:
        raise InputError(
            "This model needs the package ultralytics, which has a licence of its own. Install it."
        ) from error


def is_checkpoint(path: Path) -> bool:
    return any(name.startswith(_MODELS) for name in _named_classes(path))


def build(_: str, args: dict[str, Any]) -> nn.Module:
    model = getattr(library().nn.tasks, _DETECTOR)(args["yaml"], verbose=False)
    head = model.model[-1]
    # Otherwise it keeps the cells' places of its last call, in a tensor that an export cannot follow.
    head.dynamic = True
    if args["end2end"]:
        model.end2end = True
        vars(head)["postprocess"] = nn.Identity()  # Serving picks the best candidates, so the head need not.
    return model


def list_checkpoint(path: Path) -> Listing:
    checkpoint, model = _read(path)
    size = (checkpoint.get("train_args") or {}).get("imgsz", 640)
    end2end, channels = bool(getattr(model.model[-1], "end2end", False)), model.yaml.get("channels", 3)
    objects = {"most": 300, "threshold": 0.25, "clipping": "after_nms", "one_class_each": not end2end}
    preprocessing = {
        "resize": "letterbox",
        "image_size": max(size) if isinstance(size, list | tuple) else size,
        "antialias": False,
        "padding": _GREY,
        "mean": [0.0] * channels,
        "std": [1.0] * channels,
        "objects": objects | {"nms_iou": None if end2end else 0.7},
    }
    labels = list(model.names.values() if isinstance(model.names, dict) else model.names)
    return Listing(NAME, {"yaml": model.yaml, "end2end": end2end}, preprocessing, labels, path, task=DETECTION)


def read_weights(path: Path) -> dict[str, torch.Tensor]:
    return _read(path)[1].float().state_dict()


def _named_classes(path: Path) -> list[str]:
    try:
        return torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
    except (RuntimeError, ValueError, pickle.UnpicklingError):  # It is no checkpoint, as its own reader will say.
        return []


def _read(path: Path) -> tuple[dict[str, Any], Any]:
    """The file is a pickle. Of all that it names, only layers are made, so no code of its choice runs."""
    names = _named_classes(path)
    if other := next((x for x in names if x.startswith(_MODELS) and x != _MODELS + _DETECTOR), None):
        raise InputError(
            f"{path} holds a {other.removeprefix(_MODELS)}. Of Ultralytics, slimgate takes YOLO's detectors."
        )
    library()
    try:
        with torch.serialization.safe_globals([(_layer_or_stand_in(name), name) for name in names]):
            checkpoint = torch.load(path, "cpu", weights_only=True)
        return checkpoint, checkpoint.get("ema") or checkpoint["model"]
    except (AttributeError, ImportError, KeyError, RuntimeError, TypeError, pickle.UnpicklingError) as error:
        raise InputError(f"{path} cannot be read with this release of ultralytics: {first_line(error)}") from error


def _layer_or_stand_in(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    if name == "builtins.set":
        return set
    if module.startswith(("torch.nn.modules.", "ultralytics.nn.modules", _MODELS[:-1])):
        found = getattr(importlib.import_module(module), attribute)
        if isinstance(found, type) and issubclass(found, nn.Module):
            return found
    return _Unread
