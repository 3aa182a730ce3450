"""Build an image classifier with its weights, at the image size of the workload."""

from pathlib import Path
from typing import Any

from timm.layers import PatchEmbed
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from slimgate.core.data.images import Preprocessing
from slimgate.core.base.errors import InputError
from slimgate.core.structure.graph.find_sites import find_heads
from slimgate.core.models.architecture import Architecture
from slimgate.core.models.source import TeacherSource
from slimgate.core.models.weights import load_weights

_PLAIN_RESIZE: dict[str, Any] = {"crop_pct": 1.0, "crop_mode": "center", "interpolation": "bilinear"}


def build_image_teacher(
    source: TeacherSource, image_size: int | None, seed: int
) -> tuple[nn.Module, Architecture, Preprocessing]:
    architecture = source.architecture
    model = architecture.build(seed)
    preprocessing = _preprocessing(source, model, image_size)
    # A ViT takes its weights at its own size, and only then has its position embedding resampled.
    resizable = isinstance(model, VisionTransformer) and isinstance(model.patch_embed, PatchEmbed)
    shape = (_preprocessing(source, model, None) if resizable else preprocessing).shape
    try:
        heads = find_heads(model, shape)
    except InputError:
        raise
    except Exception as error:  # The model's own code may raise anything.
        raise InputError(f"{architecture.name} does not run on images of the shape {shape}: {error}") from error
    if source.weights is not None:
        load_weights(model, architecture, heads, Path(source.weights))
    args = dict(architecture.args)
    if isinstance(model, VisionTransformer) and shape != preprocessing.shape:
        if preprocessing.image_size % (patch := model.patch_embed.patch_size[0]):
            raise InputError(f"workload.image_size {image_size} is not a multiple of the patch size, {patch}.")
        model.set_input_size(img_size=preprocessing.shape[1:])
        args["img_size"] = preprocessing.image_size
    outputs = {name: len(model.get_parameter(f"{name}.weight")) for name in heads}
    return model, architecture.model_copy(update={"args": args, "heads": outputs}), preprocessing


def _preprocessing(source: TeacherSource, model: Any, image_size: int | None) -> Preprocessing:
    settings: Any = _PLAIN_RESIZE | getattr(model, "pretrained_cfg", {}) | source.preprocessing
    own_size = getattr(getattr(model, "patch_embed", None), "img_size", None) or settings.get("input_size")
    size = image_size or (own_size[-1] if isinstance(own_size, list | tuple) else own_size)
    needed = {"model.mean": settings.get("mean"), "model.std": settings.get("std"), "workload.image_size": size}
    if missing := [key for key, value in needed.items() if value is None]:
        raise InputError(f"{source.architecture.name} does not say how it takes images. Set {', '.join(missing)}.")
    if settings["crop_mode"] not in ("center", "squash"):
        raise InputError(f"The model's crop mode, {settings['crop_mode']}, is not supported.")
    mean, std = list(settings["mean"]), list(settings["std"])
    channels = source.architecture.args.get("in_chans", len(mean))
    if channels not in (1, 3):
        raise InputError(f"The model takes {channels} channels; images have 1 or 3.")
    assert isinstance(channels, int)
    if channels != len(mean):
        mean, std = [sum(mean) / len(mean)] * channels, [sum(std) / len(std)] * channels
    return Preprocessing(image_size=size, mean=mean, std=std, **{key: settings[key] for key in _PLAIN_RESIZE})
