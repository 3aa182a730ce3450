"""Read from a model's result on a photo how it writes its boxes or its mask."""

from typing import Any

import torch

from slimgate.core.base.errors import InputError
from slimgate.core.structure.adapter import leaves
from slimgate.core.structure.dense.models import BoxLayout, Keys, MaskLayout

_MASK_KEYS = ("out", "logits", "masks", "mask", "output", "pred")
_LARGEST_SHARE = 2  # Most boxes that reach beyond this are in pixels.
_NEARLY_ALL = 0.95


def find_mask_layout(result: Any) -> MaskLayout:
    """Among several maps, the one with a usual name, or else the first."""
    maps = {keys: x for keys, x in _tensors(result).items() if x.ndim in (3, 4)}
    if not maps:
        raise InputError(
            f"A segmenter must give logits as (batch, class, row, column), and this gives {_shapes(result)}."
        )
    keys = next((keys for name in _MASK_KEYS for keys in maps if keys[-1:] == (name,)), next(iter(maps)))
    found = maps[keys]
    is_lone = found.ndim == 3 or found.shape[1] == 1
    adds_up = is_lone or bool((found.sum(1) - 1).abs().max() < 1e-3)
    return MaskLayout(logits=keys, are_chances=_are_chances(found) and adds_up)


def find_box_layout(result: Any, classes: int | None) -> BoxLayout:
    """The number of `classes` tells whether a further score is the objectness, or stands for no object."""
    tensors = {keys: x for keys, x in _tensors(result).items() if x.ndim == 3}
    if ("pred_boxes",) in tensors and ("logits",) in tensors:
        has_no_object = tensors["logits",].shape[2] - 1 == _known(classes)
        return BoxLayout(
            boxes=("pred_boxes",), scores=("logits",), activation="softmax" if has_no_object else "sigmoid"
        )

    for of_boxes, of_scores in _possible_keys(tensors):
        for channels_first in (False, True):
            boxes, scores = (
                tensors[x].transpose(1, 2) if channels_first else tensors[x] for x in (of_boxes, of_scores)
            )
            if of_boxes == of_scores:
                boxes, scores = boxes[..., :4], scores[..., 4:]
            further = scores.shape[2] - _known(classes)
            most_further = 1 if of_boxes == of_scores else 0
            if boxes.shape[1:] != (scores.shape[1], 4) or not 0 <= further <= most_further:
                continue
            return BoxLayout(
                boxes=of_boxes,
                scores=of_scores,
                channels_first=channels_first,
                # A box far from the origin has a centre that is larger than its size.
                corners=bool((boxes[..., 2:] >= boxes[..., :2]).all(2).float().mean() > _NEARLY_ALL),
                in_pixels=bool(boxes.amax(2).median() > _LARGEST_SHARE),
                activation="none" if _are_chances(scores) else "sigmoid",
                objectness=bool(further),
            )
    raise InputError(
        f"A detector must give a box and a score for each of its {classes} classes, for all candidates and before any "
        f"suppression. This one gives {_shapes(result)}. See docs/tasks.md, or set model.labels."
    )


def _possible_keys(tensors: dict[Keys, torch.Tensor]) -> list[tuple[Keys, Keys]]:
    """Lists where boxes and scores may be: both in the first tensor, or in a tensor each."""
    first = list(tensors)[:2]
    return [(keys, keys) for keys in first[:1]] + [(x, y) for x in first for y in first if x != y]


def _known(classes: int | None) -> int:
    if classes is None:
        raise InputError("Neither the detector nor the data names the classes. List them in model.labels.")
    return classes


def _are_chances(scores: torch.Tensor) -> bool:
    return bool(scores.min() >= 0 and scores.max() <= 1)


def _tensors(result: Any) -> dict[Keys, torch.Tensor]:
    return {keys: x for keys, x in leaves(result) if isinstance(x, torch.Tensor) and x.is_floating_point()}


def _shapes(result: Any) -> str:
    return ", ".join(str(tuple(x.shape)) for x in list(_tensors(result).values())[:4]) or "no floats"
