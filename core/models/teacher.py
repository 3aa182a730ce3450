"""Load the teacher, with its own preprocessing and a head that fits the data."""

from pathlib import Path
from typing import Any

from timm.layers import PatchEmbed
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from slimgate.core.data.images import Preprocessing
from slimgate.core.errors import InputError
from slimgate.core.export.bundle import Bundle, ModelSpec
from slimgate.core.families.traced import find_heads
from slimgate.core.models.architecture import Architecture, renew_head, select_outputs
from slimgate.core.models.labels import Vocabulary, check_distinct
from slimgate.core.models.source import TeacherSource
from slimgate.core.models.weights import load_weights
from slimgate.core.progress import log

_PLAIN_RESIZE: dict[str, Any] = {"crop_pct": 1.0, "crop_mode": "center", "interpolation": "bilinear"}
_TRAINING_HINT = "set train_teacher.enabled=true to train the model on these classes"


def load_teacher(
    source: TeacherSource,
    classes: list[str],
    *,
    image_size: int | None,
    keep_all_classes: bool,
    train: bool | str,
    seed: int,
) -> tuple[Bundle, bool]:
    """The teacher, and whether it has to be trained before it can teach."""
    model, architecture, preprocessing = _build(source, image_size, seed)
    heads = [model.get_submodule(name) for name in architecture.heads]
    pretrained = source.weights is not None
    vocabulary = Vocabulary.of(source.labels, len(heads[0].get_parameter("weight")), pretrained)
    labels = [names[0] for names in vocabulary.names]
    matched = vocabulary.match(classes) if pretrained else {}
    if train is True and not classes:
        raise InputError("train_teacher.enabled needs labels, but the images are not in class folders.")
    if len(classes) == 1 and not (keep_all_classes and matched):
        raise InputError(
            f"The data has one class folder, {classes[0]}. For images without labels, give that folder itself."
        )

    needs_new_head = len(matched) < len(classes)
    if needs_new_head:
        if train is not True:
            _check_training_is_meant(source, classes, matched, len(labels), train)
        log.info("The model does not know these %d classes, so it gets a new head.", len(classes))
        for head in heads:
            renew_head(head, len(classes), seed)
        labels = classes
    elif classes:
        check_distinct(matched)
        for name, output in matched.items():
            labels[output] = name
        if len(classes) < len(labels) and not keep_all_classes:
            log.info(
                "The data has %d of the model's %d classes: the head is narrowed to them "
                "(model.keep_all_classes=true keeps all).",
                len(classes),
                len(labels),
            )
            outputs = sorted(matched.values())
            for head in heads:
                select_outputs(head, outputs)
            labels = [labels[output] for output in outputs]

    architecture = architecture.model_copy(update={"heads": dict.fromkeys(architecture.heads, len(labels))})
    spec = ModelSpec(architecture=architecture, preprocessing=preprocessing, labels=labels)
    return Bundle(model.eval(), spec), needs_new_head or train is True


def _build(source: TeacherSource, image_size: int | None, seed: int) -> tuple[nn.Module, Architecture, Preprocessing]:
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


def _check_training_is_meant(
    source: TeacherSource, classes: list[str], matched: dict[str, int], outputs: int, train: bool | str
) -> None:
    """Training replaces the head, so it does not start on what looks like a slip in the names."""
    unknown = [name for name in classes if name not in matched]
    listed = ", ".join(unknown[:5]) + (f" and {len(unknown) - 5} more" if len(unknown) > 5 else "")
    if source.weights is not None and source.labels is None and outputs == len(classes):
        raise InputError(
            f"The checkpoint does not name its {outputs} outputs, and the order of folders is no safe guess. "
            f"List them in model.labels, or {_TRAINING_HINT}."
        )
    if train is False or 2 * len(matched) > len(classes):
        raise InputError(f"No single output of the model is named {listed}. Rename them, or {_TRAINING_HINT}.")
