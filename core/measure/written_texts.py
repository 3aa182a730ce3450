"""Score the files of a model that writes text, on what they write by themselves.

One loop ruins such a score, so it also says how far a file is from its teacher along the teacher's own text.
That is far steadier, and ranks the candidates.
"""

import statistics
import zlib
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache, cached

from slimgate.core.base.hashing import hash_tensors
from slimgate.core.base.progress import log, track
from slimgate.core.base.threads import follow_now
from slimgate.core.data.dataset import Split, TrainingData
from slimgate.core.data.sequences import RequestSize
from slimgate.core.feeding.feed import open_reader
from slimgate.core.measure.disagreements import NOTICEABLE, SHOWN, shortened
from slimgate.core.models.bundle import Bundle, Stored
from slimgate.core.models.scores import Disagreement, Evaluation, Quality
from slimgate.core.runtimes.export import export_baseline
from slimgate.core.runtimes.onnx_runtime import open_graphs
from slimgate.core.serving.search import log_softmax
from slimgate.core.serving.sequence_models import Written
from slimgate.core.serving.sequences import open_sequence_model
from slimgate.core.tasks.measured import Measure

TIMED_SIZES = 5
_LIKELY_TOKENS = 32  # Of each prediction, the teacher's chances of so many are kept. The others count as one.
_LOOPING = 2.4  # A text that compresses by more repeats itself. That is Whisper's own test.
_USUAL_SOURCES = 8


@dataclass(frozen=True)
class _Output:
    """What is kept of one request."""

    text: str
    is_endless: bool
    size: RequestSize
    language: str | None
    tokens: list[int]
    # For each prediction along the teacher's text: its likeliest tokens, their log chances here, and the choice.
    likely: np.ndarray
    chances: np.ndarray
    choices: np.ndarray


@dataclass(frozen=True)
class _Outputs:
    # These are the samples' places in their split. The outputs after theirs are for the task's unusual sources.
    indices: list[int]
    all: list[_Output]

    @property
    def texts(self) -> list[str]:
        return [output.text for output in self.all[: len(self.indices)]]


def held_out_part(teacher: Bundle, data: TrainingData) -> Split:
    task: Any = teacher.spec.task
    return data.holdout.model_copy(update={"most_scored": max(1, round(data.effort * task.usual_held_out))})


def with_timed_sizes(teacher: Bundle, data: TrainingData) -> Bundle:
    """The teacher with the sizes of its requests on the held-out data, and the languages that it hears there."""
    found = _teacher_outputs(teacher, held_out_part(teacher, data))
    outputs, shares = found.all[: len(found.indices)], (np.arange(TIMED_SIZES) + 0.5) / TIMED_SIZES
    sizes = np.quantile([output.size for output in outputs], shares, axis=0, method="nearest").tolist()
    languages = [code for code, _ in Counter(output.language for output in outputs).most_common() if code]
    rules: Any = teacher.spec.preprocessing
    rules = rules.model_copy(update={"lengths": [RequestSize(*size) for size in sizes], "languages": languages})
    log.info("Requests are timed at the data's own lengths: %s.", rules.lengths_in_words())
    return Bundle(teacher.model, teacher.spec.model_copy(update={"preprocessing": rules}))


def teacher_quality(teacher: Bundle, split: Split) -> Quality:
    outputs = _teacher_outputs(teacher, split)
    return _quality(_measures(teacher, outputs, split, outputs), outputs)


def stored_quality(stored: Bundle | Stored, split: Split) -> tuple[Quality, int]:
    """Scores the model against the split's own texts, and gives the number of samples too."""
    outputs = _write(stored, split)
    return _quality(_measures(stored, outputs, split, outputs), outputs), len(outputs.indices)


def score_texts(teacher: Bundle, shipped: Bundle, split: Split) -> Evaluation:
    expected = _teacher_outputs(teacher, split)
    is_teacher = shipped.onnx is export_baseline(teacher).onnx
    actual = expected if is_teacher else _write(shipped, split, expected)
    ours, theirs = (_measures(teacher, outputs, split, expected) for outputs in (actual, expected))

    pairs = list(zip(actual.all, expected.all, strict=True))[: len(expected.indices)]
    divergences = [_divergences(*pair) for pair in pairs]
    of_samples = [float(rows.mean()) for rows in divergences]
    agrees = np.concatenate([student.choices == wanted.choices for student, wanted in pairs])
    lost = np.concatenate([_lost_chances(*pair) for pair in pairs]).mean()
    return Evaluation(
        samples=len(pairs),
        teacher=_quality(theirs, expected),
        student=_quality(ours, actual),
        agreement=agrees.mean(),
        kl=np.concatenate(divergences).mean(),
        kl_error=statistics.stdev(of_samples) / len(pairs) ** 0.5 if len(pairs) > 1 else None,
        expected_drop=100 * lost if teacher.spec.task.has_usual_divergence else theirs[0].points() - ours[0].points(),
        drop_interval=theirs[0].gain_over(ours[0])[0],
        blind_spot=None if any(expected.texts) else "the teacher writes nothing for any sample",
        disagreements=_disagreements(actual, expected, of_samples, split),
    )


def compare_texts(
    old: Bundle | Stored, new: Bundle | Stored, teacher: Bundle, split: Split
) -> tuple[str, float, float]:
    """The measure's name, what `new` gains in it, and the chance of so much between equals."""
    outputs = [_write(model, split) for model in (old, new)]
    judge = outputs[0] if split.has_truth else _teacher_outputs(teacher, split)
    before, after = (_measures(teacher, found, split, judge)[0] for found in outputs)
    return after.name, after.points() - before.points(), after.gain_over(before)[1]


def _key(teacher: Bundle, split: Split) -> tuple[object, ...]:
    """Identifies the teacher's outputs, leaving out what `with_timed_sizes` learns from those very outputs."""
    rules = teacher.spec.preprocessing.model_dump_json(exclude={"lengths", "languages"})
    return hash_tensors(teacher.model.state_dict()), rules, split.digest, split.most_scored


# The teacher is the slowest model of a run, so in one process it writes the texts of each split once.
@cached(LRUCache(4), key=_key)
def _teacher_outputs(teacher: Bundle, split: Split) -> _Outputs:
    return _write(export_baseline(teacher), split)


def _write(exported: Bundle | Stored, split: Split, teacher: _Outputs | None = None) -> _Outputs:
    """Requests run side by side with one thread each, as the steps of a decoder are too small to share."""
    assert exported.onnx is not None
    spec, task = exported.spec, exported.spec.task
    model = open_sequence_model(spec.portable_preprocessing(), spec.preprocessing.files, open_graphs(exported.onnx, 1))
    reader: Any = open_reader(split, spec, torch.device("cpu"))
    indices = reader.spread(split.most_scored)
    unusual = task.unusual_sources([reader.source(index) for index in indices[:_USUAL_SOURCES]])  # type: ignore[attr-defined]

    def answer(number: int) -> _Output:
        source = reader.source(indices[number]) if number < len(indices) else unusual[number - len(indices)]
        return _kept(model.write(source), len(source), teacher.all[number] if teacher else None)

    return _Outputs(indices, _side_by_side(answer, len(indices) + len(unusual)))


def _side_by_side(answer: Callable[[int], _Output], count: int) -> list[_Output]:
    threads = ThreadPoolExecutor(follow_now())
    try:
        return [job.result() for job in track([threads.submit(answer, number) for number in range(count)], "scoring")]
    finally:
        threads.shutdown(cancel_futures=True)


def _kept(written: Written, source_length: int, teacher: _Output | None) -> _Output:
    logits = written.logits_along(teacher.tokens if teacher else written.tokens)
    if not np.isfinite(logits).all():
        raise FloatingPointError("The model's logits are not finite.")
    count = min(_LIKELY_TOKENS, logits.shape[1])
    likely = teacher.likely if teacher else np.argpartition(-logits, count - 1)[:, :count].copy()
    return _Output(
        text=written.text,
        is_endless=not written.has_ended or loops(written.text),
        size=RequestSize(source_length, written.steps),
        language=written.language,
        tokens=written.tokens,
        likely=likely,
        chances=np.take_along_axis(log_softmax(logits), likely, 1),
        choices=logits.argmax(1),
    )


def loops(text: str) -> bool:
    """Any long text compresses well, so it is tested in pieces of about one of Whisper's windows."""
    content = bytes(ord(character) % 256 for character in text)  # In UTF-8, other scripts would compress better.
    pieces = (content[start : start + 500] for start in range(0, len(content), 500))
    return any(len(piece) > _LOOPING * len(zlib.compress(piece)) for piece in pieces)


def _divergences(student: _Output, teacher: _Output) -> np.ndarray:
    """Gives the KL of each prediction."""

    def with_rest(output: _Output) -> np.ndarray:
        chances = np.exp(output.chances.astype(np.float64))
        return np.column_stack([chances, 1 - chances.sum(1)]).clip(1e-7)

    actual, expected = with_rest(student), with_rest(teacher)
    return (expected * np.log(expected / actual)).sum(1).clip(0)


def _lost_chances(student: _Output, teacher: _Output) -> np.ndarray:
    """How much less likely the teacher finds the student's choice than its own."""
    chances = np.exp(teacher.chances)
    return chances.max(1) - (chances * (teacher.likely == student.choices[:, None])).sum(1)


def _measures(model: Bundle | Stored, outputs: _Outputs, split: Split, teacher: _Outputs) -> list[Measure]:
    task: Any = model.spec.task
    if split.has_truth:
        return task.measure_texts(outputs.texts, [split.samples[index].truth[0] for index in outputs.indices])
    return [replace(x, name=f"{x.name} against the teacher") for x in task.measure_texts(outputs.texts, teacher.texts)]


def _quality(measures: list[Measure], outputs: _Outputs) -> Quality:
    first, *others = measures
    return Quality(
        metric=first.name,
        score=first.points(),
        other_scores={measure.name: measure.points() for measure in others},
        endless=sum(output.is_endless for output in outputs.all),
    )


def _disagreements(actual: _Outputs, expected: _Outputs, divergences: list[float], split: Split) -> list[Disagreement]:
    """Of the samples whose texts differ: first those on which only the student has no end, and then the furthest."""
    found = []
    for index, student, teacher, divergence in zip(
        expected.indices, actual.all, expected.all, divergences, strict=False
    ):
        if student.text != teacher.text and divergence > NOTICEABLE:
            sample = split.samples[index]
            texts = {"teacher": teacher.text, "student": student.text, "text": "".join(sample.texts)}
            texts = {key: shortened(text) for key, text in (texts | {"label": "".join(sample.truth)}).items()}
            rank = student.is_endless and not teacher.is_endless, divergence
            found.append(
                (rank, Disagreement.model_validate({"sample": sample.name, "divergence": divergence, **texts}))
            )
    return [disagreement for _, disagreement in sorted(found, key=lambda pair: pair[0], reverse=True)[:SHOWN]]
