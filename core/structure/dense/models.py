"""The modules that a detector's and a segmenter's files hold. docs/outputs.md describes their outputs."""

from contextlib import nullcontext
from functools import reduce
from operator import getitem
from typing import Any, Literal

import torch
from torch import nn
from torch.nn import functional
from torchvision.models.detection import FCOS, RetinaNet
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.ssd import SSD

from slimgate.core.base.record import Record
from slimgate.core.structure.scaling import Scaling

SINGLE_STAGE = FCOS, RetinaNet, SSD
Keys = tuple[int | str, ...]  # They lead to one tensor in a model's nested result.
_LEAST_CHANCE = 1e-6


class BoxLayout(Record):
    """How a detector writes its candidates."""

    boxes: Keys
    scores: Keys  # If these are the same keys, the scores follow the box in one tensor.
    channels_first: bool = False
    corners: bool = False  # Otherwise a box is its centre and its size.
    in_pixels: bool = False  # Otherwise it is in shares of the image.
    activation: Literal["none", "sigmoid", "softmax"] = "none"  # Under a softmax, the last class is no object.
    objectness: bool = False  # Whether the first score is a factor of all the others.

    @property
    def has_queries(self) -> bool:
        """Whether the candidates are those of DETR and its kin, and not the cells of a dense head."""
        return self.boxes == ("pred_boxes",)


class MaskLayout(Record):
    logits: Keys
    are_chances: bool = False  # Whether the model ends in a sigmoid or a softmax.


class DenseHead(Record):
    """Neither layout is set for a detector of torchvision, whose parts are called one by one."""

    boxes: BoxLayout | None = None
    mask: MaskLayout | None = None
    values: int = 0  # That it gives for one frame.


class DenseModel(nn.Module):
    size: int | None = None  # The short side that a student shrinks its images to.

    def __init__(self, model: nn.Module, head: DenseHead, scaling: Scaling | None) -> None:
        super().__init__()
        self.model: Any = model.float()
        self.head, self.scaling = head, scaling
        if getattr(model, "aux_classifier", None) is not None:  # torchvision's segmenters run it for nothing.
            self.model.register_module("aux_classifier", None)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        seen = self.scaling.shrunk(images, self.size) if self.scaling and self.size else images
        if self.head.mask:
            logits = _logits(self.model(seen), self.head.mask)
            if seen is images:
                return logits
            sides = zip(logits.shape[2:], images.shape[2:], seen.shape[2:], strict=True)
            return functional.interpolate(
                logits, [cells * whole // small for cells, whole, small in sides], mode="bilinear"
            )
        # The eight bits of bf16 cannot place a small box.
        kind = images.device.type
        with torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext():
            return (
                _candidates(self.model(seen), self.head.boxes, seen) if self.head.boxes else _anchored(self.model, seen)
            )


def _logits(result: Any, layout: MaskLayout) -> torch.Tensor:
    """A lone logit z stands for two classes, as its sigmoid is the softmax of 0 and z."""
    logits = reduce(getitem, layout.logits, result)
    logits = logits[:, None] if logits.ndim == 3 else logits
    if int(logits.shape[1]) > 1:
        return logits.clamp_min(_LEAST_CHANCE).log() if layout.are_chances else logits
    logits = logits.logit(_LEAST_CHANCE) if layout.are_chances else logits
    return torch.cat([torch.zeros_like(logits), logits], 1)


def _candidates(result: Any, layout: BoxLayout, images: torch.Tensor) -> torch.Tensor:
    boxes, scores = (reduce(getitem, keys, result) for keys in (layout.boxes, layout.scores))
    if layout.channels_first:
        boxes, scores = boxes.transpose(1, 2), scores.transpose(1, 2)
    if layout.boxes == layout.scores:
        boxes, scores = boxes[..., :4], scores[..., 4:]
    if not layout.corners:
        centres, halves = boxes[..., :2], boxes[..., 2:] / 2
        boxes = torch.cat([centres - halves, centres + halves], 2)
    if layout.activation != "none":
        scores = scores.sigmoid() if layout.activation == "sigmoid" else scores.softmax(2)[..., :-1]
    if layout.objectness:
        scores = scores[..., :1] * scores[..., 1:]
    return torch.cat([_in_shares(boxes, images) if layout.in_pixels else boxes, scores], 2)


def _anchored(model: Any, images: torch.Tensor) -> torch.Tensor:
    """torchvision's own forward also resizes the photos and picks the objects, which serving does here."""
    maps = model.backbone(images)
    features = [maps] if isinstance(maps, torch.Tensor) else list(maps.values())
    outputs = model.head(features)
    logits, offsets = outputs["cls_logits"], outputs["bbox_regression"]
    (anchors,) = model.anchor_generator(ImageList(images, [tuple(images.shape[2:])]), features)
    if isinstance(model, FCOS):
        boxes = model.box_coder.decode(offsets, anchors)
        scores = (logits.sigmoid() * outputs["bbox_ctrness"].sigmoid()).clamp_min(_LEAST_CHANCE**2).sqrt()
    else:
        anchors = anchors.expand_as(offsets)
        boxes = model.box_coder.decode_single(offsets.flatten(0, 1), anchors.flatten(0, 1)).view_as(offsets)
        # SSD's first class is the background. It stays, with no score, so that the others keep their numbers.
        scores = functional.pad(logits.softmax(2)[..., 1:], (1, 0)) if isinstance(model, SSD) else logits.sigmoid()
    return torch.cat([_in_shares(boxes, images), scores], 2)


def _in_shares(boxes: torch.Tensor, images: torch.Tensor) -> torch.Tensor:
    height, width = images.shape[2:]
    return torch.stack([boxes[..., 0::2] / width, boxes[..., 1::2] / height], 3).flatten(2)
