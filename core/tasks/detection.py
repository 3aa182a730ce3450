"""The objects in a photo. A prediction is all of a photo's candidates, each with its box and a score for each class."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from slimgate.core.base.progress import log
from slimgate.core.data.annotations.boxes import Box
from slimgate.core.data.annotations.objects import list_object_splits
from slimgate.core.data.batch import IMAGES, Entry, Inputs
from slimgate.core.data.columns import Columns
from slimgate.core.data.dataset import Sample, Split
from slimgate.core.data.photo_reader import scored
from slimgate.core.data.photo_rules import ObjectRules, PhotoRules
from slimgate.core.models.libraries import hugging_face, torchvision_zoo
from slimgate.core.models.source import TeacherSource
from slimgate.core.serving.boxes import CORNERS, Objects, find_objects
from slimgate.core.serving.photos import objects_as_answer
from slimgate.core.serving.served import Answer
from slimgate.core.structure.dense.layouts import find_box_layout
from slimgate.core.structure.dense.models import SINGLE_STAGE, DenseHead, DenseModel
from slimgate.core.tasks import box_matching
from slimgate.core.tasks.coco_map import MOST_OBJECTS, MeanAveragePrecision, Wanted
from slimgate.core.tasks.measured import Measure
from slimgate.core.tasks.photos import OnPhotos

_LEAST_SCORED = 0.001  # The precision at a high recall needs even the unlikely objects.
_ENOUGH_OBJECTS = 20  # To tell that a teacher which finds none of them is the wrong one.
_LEAST_SURE = 0.25  # Without labels, the teacher's objects count from this score on, or from its own threshold.
_FOR_DENSE_HEADS = ObjectRules(one_class_each=True, nms_iou=0.6, clipping="after_nms", most=300, threshold=0.25)
_USING_ALL_QUERIES = ("rt_detr", "d_fine", "dfine", "deim", "lw_detr", "rf_detr")  # The others give 100 objects.


class ObjectDetection(OnPhotos):
    auto_class, output = "AutoModelForObjectDetection", "candidates"
    usual_settings = {"resize": "letterbox"}
    feature_weight, has_exact_outputs, may_have_nothing = 2.0, True, True
    pruning_price = 5.0  # A few objects decide a photo, so every lever diverges more than on a class.
    untrained_divergence = 0.08  # int8 alone diverges twice as far.

    def recognises(self, model_type: str, saved_as: str) -> bool:
        return saved_as.endswith("ForObjectDetection") and hugging_face.has_head(model_type, "OBJECT_DETECTION")

    def list_splits(self, path: Path, columns: Columns) -> list[list[Sample]]:
        return list_object_splits(path, columns)

    def used_classes(self, split: Split) -> Collection[str]:
        return {Box.parse(box).label for sample in split.samples for box in sample.truth}

    def own_settings(self, model: nn.Module) -> dict[str, Any]:
        return torchvision_zoo.detector_settings(model)

    def run_bare(self, model: nn.Module, images: torch.Tensor) -> object:
        return DenseModel(model, DenseHead(), None)(images) if isinstance(model, SINGLE_STAGE) else model(images)

    def find_head(self, model: nn.Module, images: torch.Tensor, classes: int | None) -> DenseHead:
        if isinstance(model, SINGLE_STAGE):
            return DenseHead()
        return DenseHead(boxes=find_box_layout(model(images), classes))

    def count_classes(self, output: torch.Tensor) -> int:
        return output.shape[2] - CORNERS

    def completed(self, rules: PhotoRules, head: DenseHead, output: torch.Tensor, source: TeacherSource) -> PhotoRules:
        if rules.objects or not (layout := head.boxes):
            return rules
        if layout.has_queries:  # transformers' pipeline sets the threshold.
            is_softmax, queries = layout.activation == "softmax", output.shape[1]
            most = queries if is_softmax or source.architecture.name.startswith(_USING_ALL_QUERIES) else MOST_OBJECTS
            return rules.model_copy(
                update={"objects": ObjectRules(one_class_each=is_softmax, most=most, threshold=0.5)}
            )
        log.info(
            "The model's boxes are read as %s in %s, and its scores as %s%s.",
            "corners" if layout.corners else "centres and sizes",
            "pixels" if layout.in_pixels else "shares of the image",
            "probabilities" if layout.activation == "none" else "logits",
            ", after an objectness" if layout.objectness else "",
        )
        return rules.model_copy(update={"objects": _FOR_DENSE_HEADS})

    def axes(self, inputs: Inputs) -> dict[str, dict[int, str]]:
        axes, layout = super().axes(inputs), self.spec.architecture.dense.boxes  # type: ignore[union-attr]
        has_queries = layout is not None and layout.has_queries
        return axes | ({self.output: {0: "batch", 1: "cells"}} if 2 in axes[IMAGES] and not has_queries else {})

    @property
    def _objects(self) -> ObjectRules:
        assert self.rules.objects is not None
        return self.rules.objects

    def divergence(self, student: torch.Tensor, teacher: torch.Tensor, temperature: float) -> torch.Tensor:
        suppresses = self._objects.nms_iou is not None
        with torch.autocast(student.device.type, enabled=False):
            of_photos = [box_matching.divergence(*pair, suppresses) for pair in zip(student, teacher, strict=True)]
        return torch.stack(of_photos).mean()

    def direction(self, predictions: torch.Tensor, temperature: float, generator: torch.Generator) -> torch.Tensor:
        return torch.stack(
            [box_matching.direction(x, self._objects.nms_iou is not None, generator) for x in predictions]
        )

    def in_order_of(self, actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
        """Where queries are the encoder's best cells, rounding may swap two of nearly the same score."""
        decoder = self.spec.structure.query_decoder
        if not (decoder and decoder.queries):
            return actual
        nearest = torch.cdist(expected, actual, p=1).argmin(2)
        return actual.take_along_dim(nearest[..., None], 1)

    def answer(self, predictions: torch.Tensor, entry: Entry) -> Answer:
        found = find_objects(
            predictions[0].numpy(), scored(entry).placement, dict(self._objects), self._objects.threshold
        )
        return objects_as_answer(found, self.spec.labels)

    def keep(self, predictions: torch.Tensor, teacher: torch.Tensor, truth: list[Entry]) -> list[Objects]:
        """Keeps the objects, with their boxes in shares of the photo, as the labels have them."""
        kept, rules = [], dict(self._objects) | {"most": min(self._objects.most, MOST_OBJECTS)}
        for candidates, entry in zip(predictions.numpy(), truth, strict=True):
            placement = scored(entry).placement
            found = find_objects(candidates, placement, rules, _LEAST_SCORED)
            kept.append(found._replace(boxes=found.boxes / np.tile(placement.photo, 2)))
        return kept

    def measures(self, kept: list[Objects], truth: list[Entry]) -> list[Measure]:
        if not any(entry.sample.truth for entry in truth):
            return []
        precision = MeanAveragePrecision(kept, list(map(_labelled, truth)))
        return [precision.measure("mAP"), precision.measure("mAP at an IoU of 0.5", slice(1))]

    def likeness(self, kept: list[Objects], teacher: list[Objects], truth: list[Entry]) -> Measure:
        sure = [found.above(max(_LEAST_SURE, self._objects.threshold)) for found in teacher]
        wanted = [Wanted(found.boxes, found.classes, np.zeros(len(found.boxes))) for found in sure]
        return MeanAveragePrecision(kept, wanted).measure("mAP against the teacher")

    def steady_drop(self, kept: list[Objects], teacher: list[Objects], points: float, agreement: float) -> float:
        """The student's own errors add to the teacher's as independent ones do, by their squares."""
        return points * (1 - agreement) ** 2

    def least_points(self, kept: list[Objects], truth: list[Entry]) -> float | None:
        return 1.0 if sum(len(entry.sample.truth) for entry in truth) >= _ENOUGH_OBJECTS else None


def _labelled(entry: Entry) -> Wanted:
    boxes, outputs = list(map(Box.parse, entry.sample.truth)), scored(entry).reader.outputs
    corners = np.array([box.corners for box in boxes]).reshape(-1, CORNERS)
    return Wanted(corners, np.array([outputs[box.label] for box in boxes]), np.array([x.is_ignored for x in boxes]))
