"""The divergence of each scored sample, and the samples on which the student is furthest from its teacher."""

import base64
import heapq
import io
import math
import statistics
from typing import NamedTuple

import torch

from slimgate.core.data.batch import IDS, Batch, Inputs, Reader
from slimgate.core.data.decoding import open_image
from slimgate.core.data.images import Preprocessing
from slimgate.core.data.tokens import Tokenization, WindowReader
from slimgate.core.models.bundle import ModelSpec
from slimgate.core.models.scores import Disagreement

SHOWN = 6
NOTICEABLE = 1e-4  # Below this, two models differ only by rounding.
_CHARACTERS, _THUMBNAIL = 240, (96, 96)


class _Found(NamedTuple):
    divergence: float
    number: int  # This is its place in the reader.
    teacher: str
    student: str
    first_tokens: list[int]
    pictures: list[str]


class Divergences:
    """Watches the batches go by, and keeps one number for each sample."""

    def __init__(self, spec: ModelSpec, reader: Reader) -> None:
        self._spec, self._task, self._reader = spec, spec.task, reader
        self._all: list[float] = []
        self._of_batches: list[tuple[float, int]] = []  # Each with its number of predictions.
        self._largest: list[_Found] = []  # A heap.

    def add(self, indices: list[int], batch: Batch, student: torch.Tensor, teacher: torch.Tensor) -> None:
        if len(teacher):
            self._of_batches.append((float(self._task.divergence(student, teacher, 1.0)), len(teacher)))
        counts = _predictions_of_each(batch.inputs, len(teacher))
        for place, (ours, theirs) in enumerate(zip(student.split(counts), teacher.split(counts), strict=True)):
            if not len(theirs) or not ours.isfinite().all():  # The scoring itself refuses the second.
                continue
            self._all.append(divergence := float(self._task.divergence(ours, theirs, 1.0)))
            if divergence > (self._largest[0].divergence if len(self._largest) == SHOWN else NOTICEABLE):
                entry = batch.truth[place] if batch.truth else None
                wanted, given = (shortened(self._task.in_words(predictions, entry)) for predictions in (theirs, ours))
                tokens = batch.inputs.tensors[IDS][place].tolist() if isinstance(self._reader, WindowReader) else []
                pictures = [x for predictions in (theirs, ours) if (x := self._task.as_picture(predictions, entry))]
                heapq.heappush(self._largest, _Found(divergence, indices[place], wanted, given, tokens, pictures))
                if len(self._largest) > SHOWN:
                    heapq.heappop(self._largest)

    @property
    def mean(self) -> float:
        """Taken over batches, as a task's own scoring takes it. That of a module is no plain mean over samples."""
        return statistics.fmean(*zip(*self._of_batches, strict=True)) if self._of_batches else 0.0

    @property
    def standard_error(self) -> float | None:
        """Gives the standard error of the mean divergence."""
        return statistics.stdev(self._all) / math.sqrt(len(self._all)) if len(self._all) > 1 else None

    def largest(self) -> list[Disagreement]:
        return [self._described(found) for found in sorted(self._largest, reverse=True)]

    def _described(self, found: _Found) -> Disagreement:
        preprocessing, split = self._spec.preprocessing, self._reader.split
        both = Disagreement(sample="", divergence=found.divergence, teacher=found.teacher, student=found.student)
        if found.first_tokens:  # A language model's windows run across the samples of its data.
            assert isinstance(preprocessing, Tokenization)
            text = preprocessing.bare_tokenizer().decode(found.first_tokens)
            return both.model_copy(update={"sample": f"window {found.number + 1}", "text": shortened(text)})

        sample = split.samples[found.number]
        details = {"sample": sample.name, "label": self._task.class_title(sample.label) if sample.label else ""}
        if isinstance(preprocessing, Preprocessing):
            details["thumbnail"] = _thumbnail(split.root, sample.name, preprocessing.bit_depth)
        elif isinstance(preprocessing, Tokenization):
            # A tagger's texts are the words of one sentence.
            details["text"] = shortened((" " if len(sample.texts) > 2 else " | ").join(sample.texts))
        return both.model_copy(update=details | {"pictures": found.pictures})


def _predictions_of_each(inputs: Inputs, predictions: int) -> list[int]:
    """A tagger and a language model have a prediction for each token. Those are counted by numbering the samples."""
    if inputs.mask is None or predictions == inputs.samples:
        return [1] * inputs.samples
    numbers = torch.arange(inputs.samples)[:, None, None].expand(*inputs.mask.shape, 1)
    return inputs.predicting(numbers).flatten().bincount(minlength=inputs.samples).tolist()


def shortened(text: str) -> str:
    return text if len(text) <= _CHARACTERS else text[:_CHARACTERS] + "…"


def _thumbnail(root: str, name: str, bit_depth: int) -> str:
    image, file = open_image(root, name, bit_depth).convert("RGB"), io.BytesIO()
    image.thumbnail(_THUMBNAIL)
    image.save(file, "JPEG", quality=80)
    return base64.b64encode(file.getvalue()).decode()
