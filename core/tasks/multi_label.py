"""Any number of labels for each text or image, each by a logit of its own."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from slimgate.core.data.batch import Entry
from slimgate.core.data.columns import Columns
from slimgate.core.data.dataset import Sample, TrainingData
from slimgate.core.data.text_files import check_truths
from slimgate.core.data.value_columns import LABELLED, LabelSets
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.libraries.hub import Listing
from slimgate.core.models.source import TeacherSource
from slimgate.core.tasks.choice import Choice
from slimgate.core.tasks.heads import output_of, with_head_for, with_labels
from slimgate.core.tasks.images import IMAGE_KEYS, OnImages, with_processor
from slimgate.core.tasks.measured import Measure, Measured, signs
from slimgate.core.tasks.plugin import TeacherOptions
from slimgate.core.tasks.text import TEXT_KEYS, OnTexts, as_encoder

_KEYS = (*Choice.keys, "data.label_column", "model.labels")


class _MultiLabel(Measured):
    build: Callable[..., Any]
    columns = LabelSets
    fewest, counted = "ten samples", "samples with a label"

    def classes(self, data: TrainingData) -> list[str]:
        return sorted({name for sample in data.train.samples for name in sample.truth} - {LABELLED})

    def learns_labels(self, data: TrainingData) -> bool:
        return data.train.has_truth

    def load_teacher(self, source: TeacherSource, options: TeacherOptions) -> tuple[Bundle, bool]:
        return with_head_for(self.build(source, options.size, options.seed), source, options)

    def divergence(self, student: torch.Tensor, teacher: torch.Tensor, temperature: float) -> torch.Tensor:
        """The sum of the labels' KLs."""
        student, teacher = student.float() / temperature, teacher.float() / temperature
        cross, own = (
            functional.binary_cross_entropy_with_logits(x, teacher.sigmoid(), reduction="none")
            for x in (student, teacher)
        )
        return (cross - own).sum(1).mean() * temperature**2

    def direction(self, predictions: torch.Tensor, temperature: float, generator: torch.Generator) -> torch.Tensor:
        scaled = predictions.detach() / temperature
        return (scaled.sigmoid() * (-scaled).sigmoid()).sqrt() * signs(predictions, generator)

    def label_loss(self, predictions: torch.Tensor, targets: Any, smoothing: float = 0.0) -> torch.Tensor:
        flags = torch.from_numpy(self._flags(targets)).to(predictions)
        flags = flags * (1 - smoothing) + smoothing / flags.shape[1]
        return (
            functional.binary_cross_entropy_with_logits(self._logits(predictions), flags, reduction="none")
            .sum(1)
            .mean()
        )

    def keep(self, predictions: torch.Tensor, teacher: torch.Tensor, truth: list[Entry]) -> np.ndarray:
        return self._logits(predictions).numpy()

    def in_words(self, predictions: torch.Tensor, entry: Entry | None) -> str:
        logits = self._logits(predictions)[0].tolist()
        return ", ".join(name for name, logit in zip(self.spec.labels, logits, strict=True) if logit > 0) or "no label"

    def measures(self, kept: list[Any], truth: list[Entry]) -> list[Measure]:
        if not all(entry.sample.truth for entry in truth):
            return []
        logits, flags = np.stack(kept), self._flags(truth)
        return [Measure("mAP", np.stack([logits, flags], 1), _mean_precision), _f1("F1", logits > 0, flags)]

    def likeness(self, kept: list[Any], teacher: list[Any], truth: list[Entry]) -> Measure:
        return _f1("F1 against the teacher", np.stack(kept) > 0, np.stack(teacher) > 0)

    def chance(self, truth: list[Entry]) -> float | None:
        shares = self._flags(truth).mean(0)
        return 100 * float(shares[shares > 0].mean()) if shares.any() else None

    def _logits(self, predictions: torch.Tensor) -> torch.Tensor:
        """A lone logit comes with a zero before it."""
        return predictions[:, -len(self.spec.labels) :]

    def _flags(self, truth: list[Entry]) -> np.ndarray:
        labels = tuple(self.spec.labels)
        flags = np.zeros((len(truth), len(labels)), bool)
        for own, entry in zip(flags, truth, strict=True):
            own[[output for name in entry.sample.truth if (output := output_of(labels, name)) is not None]] = True
        return flags


class TextMultiLabel(_MultiLabel, OnTexts):
    keys = (*_KEYS, *TEXT_KEYS, "data.pair_column")

    def describe_saved(self, listing: Listing, repository: str | Path, config: dict[str, Any]) -> Listing:
        return as_encoder(with_labels(listing, config), repository, config)

    def list_splits(self, path: Path, columns: Columns) -> list[list[Sample]]:
        return check_truths(path, super().list_splits(path, columns), "labels")


class ImageMultiLabel(_MultiLabel, OnImages):
    keys = (*_KEYS, *IMAGE_KEYS)

    def describe_saved(self, listing: Listing, repository: str | Path, config: dict[str, Any]) -> Listing:
        return with_processor(with_labels(listing, config), repository)

    def list_splits(self, path: Path, columns: Columns) -> list[list[Sample]]:
        """A folder is no set of labels."""
        splits = [[x._replace(label=None) for x in split] for split in super().list_splits(path, columns)]
        return check_truths(path, splits, "labels")


def _mean_precision(items: np.ndarray) -> float:
    """Over the labels that some sample has."""
    from sklearn.metrics import average_precision_score  # Every run imports every task.

    pairs = zip(items[:, 0].T, items[:, 1].T, strict=True)
    return float(np.mean([average_precision_score(flags, logits) for logits, flags in pairs if flags.any()] or [0]))


def _f1(name: str, given: np.ndarray, right: np.ndarray) -> Measure:
    return Measure.of_counts(name, list(zip(2 * (given & right).sum(1), given.sum(1) + right.sum(1), strict=True)))
