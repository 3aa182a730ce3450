"""One class for each image."""

import functools
import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from timm.data import ImageNetInfo, infer_imagenet_subset

from slimgate.core.config.recipe import Augmentation
from slimgate.core.data.batch import Reader
from slimgate.core.data.dataset import Split
from slimgate.core.data.digits import DIGITS, list_digits
from slimgate.core.data.images import ImageReader
from slimgate.core.models.labels import LabelNames
from slimgate.core.models.libraries import hugging_face
from slimgate.core.models.libraries.hub import Listing
from slimgate.core.tasks.classification import Classification
from slimgate.core.tasks.images import IMAGE_KEYS, OnImages, with_processor


class ImageClassification(OnImages, Classification):
    keys = (*Classification.keys, *IMAGE_KEYS, "masked.mode")
    built_in = {DIGITS: list_digits}
    variants = {"multi-label": "image-multi-label", "regression": "image-regression", "backbone": "image-embedding"}

    def recognises(self, model_type: str, saved_as: str) -> bool:
        other_head = "For" in saved_as and "ForImageClassification" not in saved_as
        return hugging_face.has_head(model_type, "IMAGE_CLASSIFICATION") and not other_head

    def describe_saved(self, listing: Listing, repository: str | Path, config: dict[str, Any]) -> Listing:
        listing = with_processor(super().describe_saved(listing, repository, config), repository)
        return replace(listing, labels=None if _is_imagenet(listing.labels or []) else listing.labels)

    def vocabulary(self, labels: list[str] | None, outputs: int, trained: bool) -> LabelNames:
        if labels is None and trained and (subset := infer_imagenet_subset({"num_classes": outputs})):
            info = ImageNetInfo(subset)
            return LabelNames([[x, *info.label_name_to_description(x).split(", ")] for x in info.label_names()])
        return LabelNames.of(labels, outputs)

    def class_title(self, label: str) -> str:
        return _wordnet_names().get(label, label)

    def reader(self, split: Split, spec: Any, device: torch.device, augment: Augmentation, reread: bool) -> Reader:
        return ImageReader(split, spec.labels, device, spec.preprocessing, augment, reread)


@functools.cache
def _wordnet_names() -> dict[str, str]:
    """ImageNet's folders are named by ids such as n02085620, which tell a reader nothing."""
    info = ImageNetInfo()
    return {x: f"{info.label_name_to_description(x).partition(',')[0]} ({x})" for x in info.label_names()}


def _is_imagenet(labels: list[str]) -> bool:
    """ImageNet's own vocabulary is better: it knows WordNet ids, and tells the two cranes apart."""
    usual = ImageNetInfo().label_descriptions()
    return len(labels) == len(usual) and statistics.fmean(map(str.__eq__, labels, usual)) > 0.9
