"""Load the teacher, with its own preprocessing and a head that fits the data."""

import pickle
from typing import Any

import torch
from safetensors import SafetensorError
from timm.models import load_state_dict
from torch import nn

from slimgate.core.data.images import Preprocessing
from slimgate.core.errors import InputError
from slimgate.core.export.bundle import Bundle, ModelSpec
from slimgate.core.models.families import Architecture, describe
from slimgate.core.models.labels import Vocabulary, check_distinct
from slimgate.core.models.source import TeacherSource
from slimgate.core.progress import log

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
    model, args = _build(source, seed)
    structure = describe(model)
    for name, reason in structure.left_whole.items():
        log.info("Left whole: %s (%s).", name, reason)

    preprocessing = _preprocessing(source, model, args, image_size)
    if hasattr(model, "set_input_size"):
        model.set_input_size(img_size=preprocessing.shape[1:])
        args["img_size"] = preprocessing.image_size

    pretrained = source.weights is not None
    vocabulary = Vocabulary.of(source.labels, model.get_classifier().out_features, pretrained)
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
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            model.reset_classifier(len(classes))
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
            _narrow(model.get_classifier(), outputs)
            labels = [labels[output] for output in outputs]
    else:
        log.info("The images have no labels, so the student is judged by its agreement with the teacher.")

    architecture = Architecture(name=source.architecture.name, args=args | {"num_classes": len(labels)})
    spec = ModelSpec(architecture=architecture, preprocessing=preprocessing, labels=labels)
    return Bundle(model.eval(), spec), needs_new_head or train is True


def _build(source: TeacherSource, seed: int) -> tuple[Any, dict[str, Any]]:
    name, args = source.architecture.name, dict(source.architecture.args)
    model: Any = source.architecture.build(seed)
    if source.weights is None:
        return model, args
    try:
        state = load_state_dict(source.weights, weights_only=True)
    except (AttributeError, EOFError, OSError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
        raise InputError(f"{source.weights} is not a safetensors file or a checkpoint of tensors alone.") from error

    head = state.get(f"{model.pretrained_cfg['classifier']}.weight")
    if head is None:
        describe(model)
        raise InputError(f"{source.weights} does not fit {name}: it holds no classifier.")
    if len(head) != model.num_classes:
        args["num_classes"] = len(head)
        model = Architecture(name=name, args=args).build(seed)
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        first_problem = str(error).splitlines()[1].strip()
        raise InputError(f"{source.weights} does not fit {name}: {first_problem[:200]}") from error
    return model, args


def _preprocessing(source: TeacherSource, model: Any, args: dict[str, Any], image_size: int | None) -> Preprocessing:
    settings = model.pretrained_cfg | source.preprocessing
    if settings.get("crop_mode", "center") not in ("center", "squash"):
        raise InputError(f"The model's crop mode, {settings['crop_mode']}, is not supported.")
    mean, std = list(settings["mean"]), list(settings["std"])
    channels = args.get("in_chans", len(mean))
    if channels not in (1, 3):
        raise InputError(f"The model takes {channels} channels; images have 1 or 3.")
    if channels != len(mean):
        mean, std = [sum(mean) / len(mean)] * channels, [sum(std) / len(std)] * channels
    own_size = model.patch_embed.img_size if hasattr(model, "patch_embed") else settings["input_size"]
    size = image_size or own_size[-1]
    if hasattr(model, "patch_embed") and size % model.patch_embed.patch_size[0]:
        raise InputError(
            f"workload.image_size {size} is not a multiple of the patch size, {model.patch_embed.patch_size[0]}."
        )
    return Preprocessing(
        image_size=size,
        crop_pct=settings["crop_pct"],
        crop_mode=settings.get("crop_mode", "center"),
        interpolation=settings["interpolation"],
        mean=mean,
        std=std,
    )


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


def _narrow(head: nn.Linear, outputs: list[int]) -> None:
    head.weight = nn.Parameter(head.weight.detach()[outputs])
    if head.bias is not None:
        head.bias = nn.Parameter(head.bias.detach()[outputs])
    head.out_features = len(outputs)
