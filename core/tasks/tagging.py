"""A tag for each word: named entities, or parts of speech."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from slimgate.core.base.progress import log
from slimgate.core.config.recipe import Augmentation
from slimgate.core.data.batch import Entry, Inputs, Reader
from slimgate.core.data.columns import Columns
from slimgate.core.data.dataset import Sample, Split, TrainingData
from slimgate.core.data.entry_readers import by_sample
from slimgate.core.data.tagged_files import ENTITY_TAG, list_tagged
from slimgate.core.data.windows import OverlapReader, Words
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.libraries.hub import Listing
from slimgate.core.models.source import TeacherSource
from slimgate.core.serving.windows import NOWHERE, cut_sentence
from slimgate.core.serving.within_texts import find_entities
from slimgate.core.tasks.choice import Choice
from slimgate.core.tasks.heads import output_of, with_head_for, with_labels
from slimgate.core.tasks.measured import Measure, Measured
from slimgate.core.tasks.plugin import TeacherOptions
from slimgate.core.tasks.text import TEXT_KEYS, OnTexts, as_encoder

# Most tokens are plainly no entity. This puts their mean KL on the scale that a classifier's has.
_TOKENS_IN_A_DECISION = 10


class Tagging(Measured, Choice, OnTexts):
    keys = (*Choice.keys, *TEXT_KEYS, "data.label_column", "model.labels")
    auto_class = "AutoModelForTokenClassification"
    fewest, counted = "ten sentences", "sentences with an entity"
    reads_windows = True
    cpu_share = 0.35  # A sentence teaches at each of its tokens.

    def recognises(self, model_type: str, saved_as: str) -> bool:
        return saved_as.endswith("ForTokenClassification")

    def describe_saved(self, listing: Listing, repository: str | Path, config: dict[str, Any]) -> Listing:
        return as_encoder(with_labels(listing, config), repository, config)

    def classes(self, data: TrainingData) -> list[str]:
        return sorted({tag for sample in data.train.samples for tag in sample.truth})

    def learns_labels(self, data: TrainingData) -> bool:
        return data.train.has_truth

    def load_teacher(self, source: TeacherSource, options: TeacherOptions) -> tuple[Bundle, bool]:
        teacher, untaught = with_head_for(self.build(source, options.size, options.seed), source, options)
        if all(map(str.isdecimal, teacher.spec.labels)):
            log.warning("The tags are only numbers, so no entities are scored. List their names in model.labels.")
        return teacher, untaught

    def list_splits(self, path: Path, columns: Columns) -> list[list[Sample]]:
        return list_tagged(path, columns)

    def reader(self, split: Split, spec: Any, device: torch.device, augment: Augmentation, reread: bool) -> Reader:
        return OverlapReader(split, device, spec.preprocessing, cut_sentence, Words)

    def axes(self, inputs: Inputs) -> dict[str, dict[int, str]]:
        return super().axes(inputs) | {self.output: {0: "batch", 1: "length"}}

    def divergence(self, student: torch.Tensor, teacher: torch.Tensor, temperature: float) -> torch.Tensor:
        return _TOKENS_IN_A_DECISION * super().divergence(student, teacher, temperature)

    def direction(self, predictions: torch.Tensor, temperature: float, generator: torch.Generator) -> torch.Tensor:
        return _TOKENS_IN_A_DECISION**0.5 * super().direction(predictions, temperature, generator)

    def label_loss(self, predictions: torch.Tensor, targets: Any, smoothing: float = 0.0) -> torch.Tensor:
        labels = tuple(self.spec.labels)
        found = [
            output_of(labels, entry.sample.truth[word]) if word != NOWHERE and entry.sample.truth else None
            for entry in targets
            for word in entry.detail.tolist()
        ]
        outputs = torch.tensor([NOWHERE if output is None else output for output in found], device=predictions.device)
        total = functional.cross_entropy(
            predictions, outputs, ignore_index=NOWHERE, reduction="sum", label_smoothing=smoothing
        )
        return _TOKENS_IN_A_DECISION * total / len(predictions)

    def keep(self, predictions: torch.Tensor, teacher: torch.Tensor, truth: list[Entry]) -> list[np.ndarray]:
        return [choices.numpy() for choices in predictions.argmax(1).split([len(entry.detail) for entry in truth])]

    def in_words(self, predictions: torch.Tensor, entry: Entry | None) -> str:
        assert entry is not None
        (tags,) = self._tags(self.keep(predictions, predictions, [entry]), [entry])
        tagged = (f"{word}/{tag}" for word, tag in zip(entry.sample.texts, tags, strict=True) if tag != "O")
        return " ".join(tagged) or "no entity"

    def measures(self, kept: list[Any], truth: list[Entry]) -> list[Measure]:
        samples, labels = [truth[places[0]].sample for places in by_sample(truth)], tuple(self.spec.labels)
        if not all(sample.truth for sample in samples):
            return []
        right = [[x if (n := output_of(labels, x)) is None else labels[n] for x in y.truth] for y in samples]
        return [self._compare(self._tags(kept, truth), right)]

    def likeness(self, kept: list[Any], teacher: list[Any], truth: list[Entry]) -> Measure:
        found = self._compare(self._tags(kept, truth), self._tags(teacher, truth))
        return replace(found, name=f"{found.name} against the teacher")

    def chance(self, truth: list[Entry]) -> float | None:
        return 0 if any(tag != "O" for entry in truth for tag in entry.sample.truth) else None

    def _tags(self, kept: list[np.ndarray], truth: list[Entry]) -> list[list[str]]:
        """Gives the tags of each sentence. A word that has no token, as an invisible one, is outside all entities."""
        sentences = []
        for places in by_sample(truth):
            sentences.append(tags := ["O"] * len(truth[places[0]].sample.texts))
            for place in places:
                for word, output in zip(truth[place].detail.tolist(), kept[place].tolist(), strict=True):
                    if word != NOWHERE:
                        tags[word] = self.spec.labels[output]
        return sentences

    def _compare(self, given: list[list[str]], right: list[list[str]]) -> Measure:
        pairs = list(zip(given, right, strict=True))
        if not all(map(ENTITY_TAG.fullmatch, self.spec.labels)):
            return Measure.of_counts("tag accuracy", [(sum(map(str.__eq__, x, y)), len(x)) for x, y in pairs])
        entities = [(set(find_entities(x)), set(find_entities(y))) for x, y in pairs]
        return Measure.of_counts("entity F1", [(2 * len(x & y), len(x) + len(y)) for x, y in entities])
