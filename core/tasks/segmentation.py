"""A class for each pixel of a photo. A prediction is a photo's logits, as (class, row, column)."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.metrics import accuracy_score, jaccard_score
from torch import nn
from torch.nn import functional

from slimgate.core.data.annotations.masks import list_mask_splits
from slimgate.core.data.batch import IMAGES, NO_TARGET, Entry, Inputs
from slimgate.core.data.columns import Columns
from slimgate.core.data.dataset import Sample, Split, TrainingData
from slimgate.core.data.photo_reader import scored
from slimgate.core.models.libraries import hugging_face
from slimgate.core.serving.masks import find_mask
from slimgate.core.serving.photos import mask_as_answer
from slimgate.core.serving.served import Answer
from slimgate.core.structure.dense.layouts import find_mask_layout
from slimgate.core.structure.dense.models import DenseHead
from slimgate.core.tasks.measured import Measure, signs
from slimgate.core.tasks.photos import OnPhotos

_RARE = 0.002  # A class with a smaller share of a photo weighs no more than one with this.


class _Counts(NamedTuple):
    """All that is kept of one photo. The first two have a column for each pair of a wanted and a given class."""

    labelled: np.ndarray | None
    beside_teacher: np.ndarray
    expected: np.ndarray  # Each class's intersection and union, if the teacher's probabilities were the truth.


class SemanticSegmentation(OnPhotos):
    keys = (*OnPhotos.keys, "data.ignore_value", "finetune.label_loss")
    auto_class = "AutoModelForSemanticSegmentation"
    usual_settings = {"resize": "short-side"}
    feature_weight = 0.0  # Every pixel teaches already, and features would take one more pass of the teacher.

    def recognises(self, model_type: str, saved_as: str) -> bool:
        is_semantic = saved_as.endswith("ForSemanticSegmentation")
        return is_semantic and hugging_face.has_head(model_type, "SEMANTIC_SEGMENTATION")

    def list_splits(self, path: Path, columns: Columns) -> list[list[Sample]]:
        return list_mask_splits(path, columns)

    def used_classes(self, split: Split) -> Collection[str]:
        return split.classes.values()

    def find_head(self, model: nn.Module, images: torch.Tensor, classes: int | None) -> DenseHead:
        return DenseHead(mask=find_mask_layout(model(images)))

    def count_classes(self, output: torch.Tensor) -> int:
        return output.shape[1]

    def axes(self, inputs: Inputs) -> dict[str, dict[int, str]]:
        axes = super().axes(inputs)
        return axes | ({self.output: {0: "batch", 2: "rows", 3: "columns"}} if 2 in axes[IMAGES] else {})

    def learns_labels(self, data: TrainingData) -> bool:
        return data.train.has_truth

    def divergence(self, student: torch.Tensor, teacher: torch.Tensor, temperature: float) -> torch.Tensor:
        ours, theirs = _at_size(student, teacher.shape[2:]).log_softmax(1), teacher.float().log_softmax(1)
        of_pixels = functional.kl_div(ours, theirs, reduction="none", log_target=True).sum(1)
        return (of_pixels * _pixel_weights(teacher.argmax(1), teacher.shape[1])).sum() / len(teacher)

    def direction(self, predictions: torch.Tensor, temperature: float, generator: torch.Generator) -> torch.Tensor:
        chances = predictions.detach().float().softmax(1)
        noise = chances.sqrt() * signs(chances, generator)
        weights = _pixel_weights(chances.argmax(1), chances.shape[1])
        return (noise - chances * noise.sum(1, keepdim=True)) * weights.sqrt()[:, None]

    def label_loss(self, predictions: torch.Tensor, targets: Any, smoothing: float = 0.0) -> torch.Tensor:
        wanted = torch.from_numpy(np.stack([entry.detail for entry in targets])).to(predictions.device).long()
        logits = _at_size(predictions, wanted.shape[1:])
        of_pixels = functional.cross_entropy(logits, wanted, ignore_index=NO_TARGET, reduction="none")
        return (of_pixels * _pixel_weights(wanted, predictions.shape[1])).sum() / len(predictions)

    def answer(self, predictions: torch.Tensor, entry: Entry) -> Answer:
        return mask_as_answer(find_mask(predictions[0].numpy(), scored(entry).placement), self.spec.labels)

    def keep(self, predictions: torch.Tensor, teacher: torch.Tensor, truth: list[Entry]) -> list[_Counts]:
        kept, classes = [], predictions.shape[1]
        for ours, theirs, entry in zip(predictions, teacher, truth, strict=True):
            placement, reader = scored(entry).placement, scored(entry).reader
            given, taught = (find_mask(logits.numpy(), placement) for logits in (ours, theirs))
            labelled = (
                _pairs(reader.mask(entry.sample, placement.photo), given, classes) if entry.sample.truth else None
            )
            kept.append(_Counts(labelled, _pairs(taught, given, classes), _expected_overlaps(ours, theirs)))
        return kept

    def measures(self, kept: list[_Counts], truth: list[Entry]) -> list[Measure]:
        if not (pairs := [counts.labelled for counts in kept if counts.labelled is not None]):
            return []
        return [_measure("mIoU", pairs, _mean_iou), _measure("pixel accuracy", pairs, accuracy_score)]

    def likeness(self, kept: list[_Counts], teacher: list[_Counts], truth: list[Entry]) -> Measure:
        return _measure("mIoU against the teacher", [counts.beside_teacher for counts in kept], _mean_iou)

    def steady_drop(self, kept: list[_Counts], teacher: list[_Counts], points: float, agreement: float) -> float:
        ours, theirs = (np.sum([counts.expected for counts in side], 0) for side in (kept, teacher))
        is_seen = theirs[0] > 0
        return 100 * float(np.mean(theirs[0, is_seen] / theirs[1, is_seen] - ours[0, is_seen] / ours[1, is_seen]))

    def least_points(self, kept: list[_Counts], truth: list[Entry]) -> float:
        """What the commonest class would get, if it were the answer for every pixel."""
        wanted, _, pixels = np.concatenate([x.labelled for x in kept if x.labelled is not None], 1)
        areas = np.bincount(wanted, pixels)
        return 100 * areas.max() / areas.sum() / np.count_nonzero(areas) if np.count_nonzero(areas) > 1 else 0.0


def _at_size(logits: torch.Tensor, size: torch.Size) -> torch.Tensor:
    return logits.float() if logits.shape[2:] == size else functional.interpolate(logits.float(), size, mode="bilinear")


def _pixel_weights(classes: torch.Tensor, count: int) -> torch.Tensor:
    """They add up to one in each photo. The mIoU counts all classes alike, so the pixels of a small one weigh more."""
    places = classes.flatten(1) - NO_TARGET
    shares = torch.zeros(len(places), count + 1, device=places.device)
    shares = shares.scatter_add(1, places, torch.ones_like(places, dtype=shares.dtype)) / places.shape[1]
    weights = (shares + _RARE).rsqrt().gather(1, places) * (places > 0)
    return (weights / weights.sum(1, keepdim=True).clamp_min(1e-6)).view_as(classes)


def _pairs(wanted: np.ndarray, given: np.ndarray, classes: int) -> np.ndarray:
    """A sparse confusion matrix, whose rows are the wanted class, the given one, and the number of such pixels."""
    counts = np.bincount((wanted.astype(np.int64) * classes + given)[wanted != NO_TARGET])
    present = np.flatnonzero(counts)
    return np.stack([*np.divmod(present, classes), counts[present]])


def _expected_overlaps(student: torch.Tensor, teacher: torch.Tensor) -> np.ndarray:
    chances, choices = teacher.softmax(0).flatten(1), _at_size(student[None], teacher.shape[1:])[0].argmax(0).flatten()
    shared = choices.bincount(chances.gather(0, choices[None])[0].double(), len(chances))
    return torch.stack([shared, chances.sum(1) + choices.bincount(minlength=len(chances)) - shared]).numpy()


def _mean_iou(wanted: np.ndarray, given: np.ndarray, sample_weight: np.ndarray) -> float:
    """Averages over the classes that the split shows."""
    return jaccard_score(wanted, given, labels=np.unique(wanted), average="macro", sample_weight=sample_weight)


def _measure(name: str, pairs: list[np.ndarray], score: Any) -> Measure:
    def of_photos(numbers: np.ndarray) -> float:
        wanted, given, pixels = np.concatenate([pairs[number] for number in numbers], 1)
        return score(wanted, given, sample_weight=pixels) if len(pixels) else 0.0

    return Measure(name, np.arange(len(pairs)), of_photos)
