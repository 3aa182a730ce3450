"""Run a model and its teacher over a split, and score them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn

from slimgate.core.base.hardware import pick_device, yield_gpu_memory
from slimgate.core.base.progress import track
from slimgate.core.base.threads import FollowingSession
from slimgate.core.data.batch import IMAGES, Inputs, Reader
from slimgate.core.data.dataset import Split
from slimgate.core.data.hard_views import zoom_out
from slimgate.core.data.images import Preprocessing
from slimgate.core.data.sequences import SequenceRules
from slimgate.core.feeding.feed import Feed, open_reader
from slimgate.core.feeding.inference import Logits, evaluating, folded_copy, held_out_logits, infer, predict
from slimgate.core.measure.chat_answers import score_chats
from slimgate.core.measure.disagreements import Divergences
from slimgate.core.measure.recall import Recall
from slimgate.core.measure.reporting_sets import ReportingSets, labelled_for
from slimgate.core.measure.varied_text import kept_on_varied_text
from slimgate.core.measure.written_texts import held_out_part, score_texts
from slimgate.core.models.bundle import Bundle, ModelSpec, Stored
from slimgate.core.models.scores import Evaluation, FurtherScore
from slimgate.core.runtimes.export import export_baseline
from slimgate.core.runtimes.runtime import find_runtime
from slimgate.core.structure.layers import is_language_model
from slimgate.core.tasks.plugin import Predictor

_CPU_BATCH = 4  # More leaves the cache, which is slower, and grows the memory that a session keeps.
_UNLIKE_BATCHES = 6
_HARD_VIEW_EVERY = 3  # One in so many held-out batches is also zoomed out.
_SCALES = (0.7, 0.8, 0.9, 1.0, 1.1, 1.25, 1.4)
_Answers = Iterator[tuple[torch.Tensor, torch.Tensor, Any]]  # The student's predictions, the teacher's and the truth.


def evaluate(
    teacher: Bundle,
    shipped: Bundle,
    reporting: Split,
    device: str,
    runtime: str = "onnxruntime",
    batch_size: int = 1,
    unlike_text: bool = False,
    sets: ReportingSets | None = None,
) -> Evaluation:
    """Score what ships, beside the teacher at fp32, in the runtime that will serve it."""
    writes_text = teacher.spec.task.writes_text
    both = None if writes_text else _BothFiles(teacher, shipped, device, runtime, batch_size)

    def score(split: Split, spec: ModelSpec = teacher.spec) -> Evaluation:
        if both is None:
            return score_texts(teacher, shipped, split)
        with both.answering(split, spec) as (answers, divergences, recall):
            found = spec.task.score(answers, spec.labels)
        changes: dict[str, Any] = {"kl_error": divergences.standard_error, "disagreements": divergences.largest()}
        for role in ("teacher", "student") if recall else ():
            changes[role] = getattr(found, role).model_copy(update={"recall": recall and recall.mean(role)})
        return found.model_copy(update=changes)

    evaluation = score(reporting)
    for title, split in teacher.spec.task.other_splits().items():
        evaluation = evaluation.beside(title, score(split))
    further = list(evaluation.further)
    for name, split, max_drop in sets.sets if sets else ():
        further += _further_scores(name, score(*labelled_for(teacher.spec, split)), max_drop)
    evaluation = evaluation.model_copy(update={"further": further})
    if not (both and unlike_text):
        return evaluation
    if is_language_model(teacher.model):
        chats = score_chats(teacher, shipped, both.actual, both.expected, pick_device(device))
        return evaluation.model_copy(update={"chats": chats})
    reader = open_reader(reporting, teacher.spec, torch.device("cpu"))
    kept = kept_on_varied_text(both.actual, both.expected, reader, teacher.spec)
    return evaluation.model_copy(update={"kept_on_unlike_text": kept})


def measure_divergences(
    teacher: Bundle, shipped: Bundle, split: Split, device: str, runtime: str, batch_size: int
) -> tuple[float, float | None]:
    """The mean and its standard error, without the task's metric, which may need more of a split than these samples."""
    if teacher.spec.task.writes_text:
        scores = score_texts(teacher, shipped, split)
        return scores.kl, scores.kl_error
    both = _BothFiles(teacher, shipped, device, runtime, batch_size)
    with both.answering(split, teacher.spec) as (answers, found, _):
        for _answer in answers:
            pass
    return found.mean, found.standard_error


class _BothFiles:
    def __init__(self, teacher: Bundle, shipped: Bundle, device: str, runtime: str, batch_size: int) -> None:
        self._is_language_model = is_language_model(teacher.model)
        if self._is_language_model:  # Its file in fp32 was checked against it, and would double the memory.
            self.expected = _in_pytorch(teacher, pick_device(device))
        else:
            self.expected = open_predictor(export_baseline(teacher, runtime), runtime, device, batch_size)
        self.actual = open_predictor(shipped, runtime, device, batch_size)
        self._shipped, self._device, self._batch_size = shipped, device, batch_size

    @contextmanager
    def answering(self, split: Split, spec: ModelSpec) -> Iterator[tuple[_Answers, Divergences, Recall | None]]:
        """The divergences and the recall fill up as the answers are read."""
        reader = open_reader(split, spec, torch.device("cpu"))
        if self._device == "cpu":
            reader.scored_together = min(reader.scored_together, _CPU_BATCH)
        read_as_served(reader, self._batch_size, self._shipped)
        batches, divergences = reader.batches(split.most_scored, self._device), Divergences(spec, reader)
        recall = Recall(batches) if self._is_language_model else None

        def answers() -> _Answers:
            for indices, batch in zip(batches.groups, track(batches, "scoring"), strict=True):
                ours, theirs = self.actual(batch.inputs), self.expected(batch.inputs)
                divergences.add(indices, batch, ours, theirs)
                if recall:
                    recall.add(batch, ours, theirs)
                yield ours, theirs, batch.targets

        with batches:
            yield answers(), divergences, recall


def _in_pytorch(teacher: Bundle, device: torch.device) -> Predictor:
    model = folded_copy(teacher, device)
    return torch.no_grad()(lambda inputs: predict(model, inputs.to(device)).compute().cpu())


def _further_scores(name: str, found: Evaluation, max_drop: float | None) -> list[FurtherScore]:
    teacher, student = found.teacher.score, found.student.score
    assert teacher is not None and student is not None
    own = FurtherScore(where=f"on {name}", metric=str(found.student.metric), teacher=teacher, student=student)
    others = [score.model_copy(update={"where": f"on {name}, {score.where}"}) for score in found.further]
    return [score.model_copy(update={"max_drop": max_drop}) for score in (own, *others)]


def depends_on_batch(exported: Bundle | Stored) -> bool:
    """Dynamic int8 scales each activation by the whole batch, padding included."""
    if isinstance(exported.spec.preprocessing, SequenceRules):  # Its requests run one by one.
        return False
    nodes = exported.onnx.graph().graph.node if exported.onnx and exported.precision == "int8" else ()
    return any("DynamicQuantize" in node.op_type for node in nodes)


def read_as_served(reader: Reader, batch_size: int, *models: Bundle | Stored) -> None:
    """If that matters to one of the models. Requests come in no order of length, so they have more padding."""
    if batch_size > 1 and any(map(depends_on_batch, models)):
        reader.scored_together, reader.in_any_order = batch_size, False


def open_predictor(exported: Bundle | Stored, runtime: str, device: str, batch_size: int = 1) -> Predictor:
    """A file whose answers depend on the batch gets each sample alone if that is how it is served."""
    assert exported.file is not None
    yield_gpu_memory()
    open_with = partial(find_runtime(runtime).predictor, exported, device)
    call = FollowingSession(open_with) if device == "cpu" else open_with(torch.get_num_threads())

    def run(inputs: Inputs) -> torch.Tensor:
        return inputs.predicting(torch.from_numpy(call(inputs.arrays())))

    if batch_size == 1 and depends_on_batch(exported):
        return lambda inputs: torch.cat([run(sample) for sample in inputs.each()])
    return run


class Judge:
    """Scores candidates on held-out training data."""

    def __init__(self, teacher: Bundle, feed: Feed, hard_views: bool = False) -> None:
        """With `hard_views`, a part of an image model's `distance` is taken on images that are zoomed out."""
        self._teacher, self._feed, self._labels = teacher, feed, teacher.spec.labels
        may_zoom = isinstance(teacher.spec.preprocessing, Preprocessing) and feed.data.augment.min_crop < 1
        self._has_hard_views = hard_views and may_zoom

    @cached_property
    def _expected(self) -> list[tuple[Logits, torch.Tensor | None]]:
        return held_out_logits(self._teacher, self._feed)

    def __call__(self, model: nn.Module) -> Evaluation:
        with evaluating(model):
            return self._score(lambda inputs: infer(model, inputs, self._feed).compute())

    @torch.no_grad()
    def distance(self, model: nn.Module) -> tuple[float, Evaluation]:
        """The divergence from the teacher at the model's best scale, beside its scores.

        A smaller image changes how sure a model is, far more than what it answers.
        """
        totals, task, counts = dict.fromkeys(_SCALES, 0.0), self._feed.task, []
        expected = (logits for logits, _ in self._expected)

        def compare(inputs: Inputs, wanted: torch.Tensor) -> torch.Tensor:
            predictions = infer(model, inputs, self._feed).compute()
            # Only a head, whose outputs have labels, can take up a factor.
            for scale in (
                totals if inputs.mask is None and self._labels and not self._teacher.structure.scaling else [1.0]
            ):
                totals[scale] += float(task.divergence(scale * predictions, wanted, 1.0)) * len(predictions)
            counts.append(len(predictions))
            return predictions

        with evaluating(model):
            evaluation = self._score(lambda inputs: compare(inputs, next(expected).compute()))
            for inputs, wanted in self._hard_views if self._has_hard_views else ():
                compare(inputs, wanted)
            distance, share = min(filter(None, totals.values()), default=0.0) / sum(counts), self._feed.unlike_share
            if share:
                distance = (1 - share) * distance + share * self._distance_on_unlike_text(model)
        return distance, evaluation

    def _distance_on_unlike_text(self, model: nn.Module) -> float:
        feed = self._feed
        found = [
            feed.task.divergence(infer(model, x, feed).compute(), predictions, 1.0)
            for x, predictions in self._unlike_text
        ]
        return float(torch.stack(found).mean())

    @cached_property
    def _hard_views(self) -> list[tuple[Inputs, torch.Tensor]]:
        """Some of the held-out images, zoomed out, with the teacher's predictions."""
        feed, teacher = self._feed, folded_copy(self._teacher, self._feed.device)
        rng, views = np.random.default_rng(feed.seed), []
        with feed.holdout as holdout:
            for batch in islice(holdout, 0, None, _HARD_VIEW_EVERY):
                # The draws come from the stronger half of the zooms.
                draws = rng.uniform([0.5, 0, 0], 1, (len(batch), 3))
                inputs = Inputs({IMAGES: zoom_out(batch.inputs.tensors[IMAGES], draws)})
                views.append((inputs, infer(teacher, inputs, feed).compute()))
        return views

    @cached_property
    def _unlike_text(self) -> list[tuple[Inputs, torch.Tensor]]:
        """Some batches that no stage trains on, with the teacher's predictions."""
        feed, teacher = self._feed, folded_copy(self._teacher, self._feed.device)
        batches = [feed.unlike_inputs("judging", number, feed.effort.batch_size) for number in range(_UNLIKE_BATCHES)]
        return [(inputs, infer(teacher, inputs, feed).compute()) for inputs in batches]

    @torch.no_grad()
    def rescaled(self, model: nn.Module) -> tuple[float, Evaluation]:
        """The best factor for a classifier's logits, and its scores with that."""
        with evaluating(model), self._feed.holdout as holdout:
            predictions = [infer(model, batch.inputs, self._feed).compute() for batch in holdout]
        scored = [(x, logits.compute(), truth) for x, (logits, truth) in zip(predictions, self._expected, strict=True)]
        task, wanted = self._feed.task, torch.cat([logits for _, logits, _ in scored])
        scale = min(_SCALES, key=lambda scale: float(task.divergence(scale * torch.cat(predictions), wanted, 1.0)))
        return scale, task.score(((scale * x, logits, truth) for x, logits, truth in scored), self._labels)

    def score_file(self, exported: Bundle, runtime: str, device: str) -> Evaluation:
        if self._feed.task.writes_text:
            scores = score_texts(self._teacher, exported, held_out_part(self._teacher, self._feed.data))
            return scores.model_copy(update={"disagreements": []})
        most = self._feed.held_out_for_cpu if device == "cpu" else None
        return self._score(open_predictor(exported, runtime, device), most)

    @torch.no_grad()
    def _score(self, predictor: Predictor, most: int | None = None) -> Evaluation:
        expected = self._expected
        with self._feed.holdout as holdout:
            batches = islice(zip(holdout, expected, strict=True), most)
            return self._feed.task.score(
                ((predictor(x.inputs), logits.compute(), truth) for x, (logits, truth) in batches), self._labels
            )
