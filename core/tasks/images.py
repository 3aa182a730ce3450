"""What the tasks on images share."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from timm.layers import PatchEmbed
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from slimgate.core.base.errors import InputError
from slimgate.core.config.recipe import Augmentation
from slimgate.core.data.batch import Reader
from slimgate.core.data.columns import Columns
from slimgate.core.data.dataset import Sample, Split, TrainingData
from slimgate.core.data.decoding import find_bit_depth, hash_images
from slimgate.core.data.image_files import list_image_splits
from slimgate.core.data.images import ImageReader, Preprocessing
from slimgate.core.data.sources import Contents
from slimgate.core.models.architecture import Architecture
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.graphs.module import heads_of
from slimgate.core.models.libraries import hugging_face
from slimgate.core.models.libraries.hub import Listing
from slimgate.core.models.libraries.processors import read_image_processor
from slimgate.core.models.source import TeacherSource
from slimgate.core.models.weights import load_weights
from slimgate.core.structure.graph.find_sites import find_heads
from slimgate.core.structure.layers import Wrapper
from slimgate.core.tasks.plugin import TaskPlugin

IMAGE_KEYS = (
    *("data.max_damaged", "data.workers", "model.mean", "model.std", "model.crop_pct", "workload.image_size"),
    *("augment.min_crop", "augment.flip", "finetune.batchnorm", "data.label_column"),
)
_PLAIN_RESIZE: dict[str, Any] = {
    "crop_pct": 1.0,
    "crop_mode": "center",
    "crop_rounding": "nearest",
    "interpolation": "bilinear",
    "channel_order": "rgb",
}
FOR_RANDOM_WEIGHTS = {"mean": [0.5] * 3, "std": [0.5] * 3}  # Which have learnt no other scale.


class ImageClassifier(Wrapper):
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.model(pixel_values=images, return_dict=True).logits


class OnImages(TaskPlugin):
    auto_class = "AutoModelForImageClassification"
    wrapper: type[Wrapper] = ImageClassifier

    def build(self, source: TeacherSource, size: int | None, seed: int) -> tuple[nn.Module, Architecture, Any]:
        """The model with its weights and its own head, and its preprocessing."""
        architecture = source.architecture
        model = architecture.build(seed)
        preprocessing = _preprocessing(source, model, size)
        if architecture.is_graph:
            load_weights(model, architecture, [], source)
            return model, architecture.model_copy(update={"heads": heads_of(model)}), preprocessing
        # A ViT takes its weights at its own size, and only then has its position embedding resampled.
        resizable = isinstance(model, VisionTransformer) and isinstance(model.patch_embed, PatchEmbed)
        shape = (_preprocessing(source, model, None) if resizable else preprocessing).shape
        try:
            architecture = architecture.made_plain(model, shape, seed)
            heads = self.find_heads(model, shape)
        except InputError:
            raise
        except Exception as error:  # The model's own code may raise anything.
            raise InputError(f"{architecture.name} does not run on images of the shape {shape}: {error}") from error
        if source.weights is not None:
            model = architecture.as_written(seed) if architecture.plain_on else model
            plain_heads = [name for name in heads if f"{name}.weight" in model.state_dict()]
            load_weights(model, architecture, plain_heads, source)
            model = architecture.finished(model)
        args = dict(architecture.args)
        if isinstance(model, VisionTransformer) and shape != preprocessing.shape:
            check_patches(preprocessing.image_size, model.patch_embed.patch_size[0])
            model.set_input_size(img_size=preprocessing.shape[1:])
            args["img_size"] = preprocessing.image_size
        outputs = {name: len(model.get_parameter(f"{name}.weight")) for name in heads}
        return model, architecture.model_copy(update={"args": args, "heads": outputs}), preprocessing

    def fitted(self, teacher: Bundle, data: TrainingData, reporting: Split | None = None) -> Bundle:
        bits = find_bit_depth(data.train.root, data.train.samples)
        preprocessing = teacher.spec.preprocessing.model_copy(update={"bit_depth": bits})
        return Bundle(teacher.model, teacher.spec.model_copy(update={"preprocessing": preprocessing}))

    def find_heads(self, model: nn.Module, shape: tuple[int, ...]) -> list[str]:
        return find_heads(model, shape)

    def list_splits(self, path: Path, columns: Columns) -> list[list[Sample]]:
        return list_image_splits(path, columns)

    def hash_samples(self, root: str, samples: list[Sample], max_damaged: float) -> Contents:
        return hash_images(root, samples, max_damaged)

    def reader(self, split: Split, spec: Any, device: torch.device, augment: Augmentation, reread: bool) -> Reader:
        return ImageReader(split, None, device, spec.preprocessing, augment, reread)


def with_processor(listing: Listing, repository: str | Path) -> Listing:
    return replace(listing, preprocessing=read_image_processor(hugging_face.library(), repository))


def check_patches(size: int, patch: int) -> None:
    if size % patch:
        raise InputError(f"workload.image_size {size} is not a multiple of the patch size, {patch}.")


def _preprocessing(source: TeacherSource, model: Any, image_size: int | None) -> Preprocessing:
    usual = _PLAIN_RESIZE if source.is_trained else _PLAIN_RESIZE | FOR_RANDOM_WEIGHTS
    settings: Any = usual | getattr(model, "pretrained_cfg", {}) | source.preprocessing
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
