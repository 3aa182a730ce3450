"""Extractive question answering: the span of a context that answers a question."""

import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from slimgate.core.base.errors import InputError, needs_extra
from slimgate.core.config.recipe import Augmentation
from slimgate.core.data.batch import Entry, Inputs, Reader
from slimgate.core.data.columns import Columns
from slimgate.core.data.dataset import Sample, Split, TrainingData
from slimgate.core.data.entry_readers import by_sample
from slimgate.core.data.question_files import NO_ANSWER, list_questions
from slimgate.core.data.windows import OverlapReader, Question
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.libraries import hugging_face
from slimgate.core.models.libraries.hub import Listing
from slimgate.core.serving.windows import AnswerSpan, best_span, cut_context
from slimgate.core.tasks.choice import Choice
from slimgate.core.tasks.measured import Measure, Measured
from slimgate.core.tasks.text import TEXT_KEYS, Encoder, TrainedOnTexts, as_encoder

_OUTPUTS = ("start_logits", "end_logits")


class Answerer(Encoder):
    joins = True  # Its callers and its file get the two apart.

    def finish(self, output: Any, mask: torch.Tensor) -> Any:
        pair = output.start_logits, output.end_logits
        return torch.cat(pair, 1) if self.joins else pair


class Answering(Measured, Choice, TrainedOnTexts):
    keys = (*TEXT_KEYS, "data.pair_column", "data.label_column", *(x for x in Choice.keys if "temperature" in x))
    auto_class, wrapper, usual_length, least_length = "AutoModelForQuestionAnswering", Answerer, 384, 16
    fewest, counted = "ten questions", "questions"
    reads_windows = True
    cpu_share = 0.65  # Timing and scoring so long an input take much of a run.
    least_stretch = 3.0  # The usual steps see half of a small training set once, and the loss still falls fast.

    def recognises(self, model_type: str, saved_as: str) -> bool:
        return saved_as.endswith("ForQuestionAnswering")

    def describe_saved(self, listing: Listing, repository: str | Path, config: dict[str, Any]) -> Listing:
        if not self.recognises(listing.name, hugging_face.saved_as(config)):
            raise InputError(f"{repository} has not been trained to answer questions. Give a model that has.")
        return as_encoder(listing, repository, config)

    def fitted(self, teacher: Bundle, data: TrainingData, reporting: Split | None = None) -> Bundle:
        """It may say that there is no answer, unless the labels show that each question has one."""
        samples = data.train.samples + data.holdout.samples + (reporting.samples if reporting else [])
        abstains = not data.train.has_truth or any(sample.truth == (NO_ANSWER,) for sample in samples)
        architecture = teacher.spec.architecture
        architecture = architecture.model_copy(update={"args": architecture.args | {"abstains": abstains}})
        return Bundle(teacher.model, teacher.spec.model_copy(update={"architecture": architecture}))

    def list_splits(self, path: Path, columns: Columns) -> list[list[Sample]]:
        return list_questions(path, columns)

    def drawn_by(self, sample: Sample) -> tuple[str, ...]:
        return sample.texts[1:]

    def reader(self, split: Split, spec: Any, device: torch.device, augment: Augmentation, reread: bool) -> Reader:
        kind = partial(Question, width=spec.preprocessing.limit)
        return OverlapReader(split, device, spec.preprocessing, cut_context, kind)

    def for_callers(self, model: Any) -> nn.Module:
        (model := copy.copy(model)).joins = False
        return model

    def traced(self, model: Any, inputs: Inputs, has_heads: bool) -> tuple[nn.Module, Inputs]:
        model.joins = False
        return super().traced(model, inputs, has_heads)

    def axes(self, inputs: Inputs) -> dict[str, dict[int, str]]:
        return {name: {0: "batch", 1: "length"} for name in (*inputs.tensors, *_OUTPUTS)}

    def divergence(self, student: torch.Tensor, teacher: torch.Tensor, temperature: float) -> torch.Tensor:
        return 2 * super().divergence(_halves(student), _halves(teacher), temperature)

    def direction(self, predictions: torch.Tensor, temperature: float, generator: torch.Generator) -> torch.Tensor:
        return super().direction(_halves(predictions), temperature, generator).reshape(predictions.shape)

    def keep(self, predictions: torch.Tensor, teacher: torch.Tensor, truth: list[Entry]) -> list[AnswerSpan]:
        pairs = predictions.unflatten(1, (2, -1)).numpy()
        return [best_span(starts, ends, entry.detail) for (starts, ends), entry in zip(pairs, truth, strict=True)]

    def in_words(self, predictions: torch.Tensor, entry: Entry | None) -> str:
        assert entry is not None
        return self._answers(self.keep(predictions, predictions, [entry]), [entry])[0] or "no answer"

    def measures(self, kept: list[Any], truth: list[Entry]) -> list[Measure]:
        right = [truth[places[0]].sample.truth for places in by_sample(truth)]
        return _compare(self._answers(kept, truth), right) if all(right) else []

    def likeness(self, kept: list[Any], teacher: list[Any], truth: list[Entry]) -> Measure:
        found, _ = _compare(self._answers(kept, truth), [(text,) for text in self._answers(teacher, truth)])
        return replace(found, name="F1 against the teacher")

    def chance(self, truth: list[Entry]) -> float:
        return 0

    def _answers(self, kept: list[AnswerSpan], truth: list[Entry]) -> list[str]:
        """Gives the answers as a server does. On data that has questions with no answer, any model may give none."""
        has_unanswerable = any(entry.sample.truth == (NO_ANSWER,) for entry in truth)
        may_abstain, answers = has_unanswerable or self.spec.architecture.args.get("abstains"), []
        for places in by_sample(truth):
            best = max((kept[place] for place in places), key=lambda span: span.score)
            abstains = may_abstain and min(kept[place].abstaining for place in places) > best.score
            answers.append(NO_ANSWER if abstains else truth[places[0]].sample.texts[1][best.start : best.end])
        return answers


def _halves(predictions: torch.Tensor) -> torch.Tensor:
    return predictions.reshape(2 * len(predictions), -1)


def _compare(given: list[str], right: list[tuple[str, ...]]) -> list[Measure]:
    with needs_extra("transformers"):
        from torchmetrics.functional.text import squad

    found = [
        squad({"id": "", "prediction_text": text}, {"id": "", "answers": {"text": list(answers)}})
        for text, answers in zip(given, right, strict=True)
    ]
    names = {"F1": "f1", "exact match": "exact_match"}
    return [Measure(name, np.array([float(x[key]) for x in found]), factor=1) for name, key in names.items()]
