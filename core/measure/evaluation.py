"""Run a model and its teacher over a split, and score them."""

from collections.abc import Callable

import torch
from cachetools import LRUCache, cached
from torch import nn

from slimgate.core.data.batch import Inputs
from slimgate.core.data.dataset import Split
from slimgate.core.models.feed import Feed, open_reader
from slimgate.core.models.bundle import Bundle, Stored
from slimgate.core.runtimes.export import export_baseline
from slimgate.core.base.hardware import yield_gpu_memory
from slimgate.core.runtimes.onnx_runtime import OUTPUT, open_session, with_blank_cache
from slimgate.core.models.folding import folded_copy
from slimgate.core.models.predictions import Logits, predict
from slimgate.core.base.progress import track
from slimgate.core.models.scores import Evaluation, Quality, measure_quality, score
from slimgate.core.models.modes import autocast, evaluating

# Gives a row of logits for each prediction.
Predictor = Callable[[Inputs], torch.Tensor]


def evaluate(teacher: Bundle, shipped: Bundle, split: Split, device: str) -> Evaluation:
    """Score the ONNX file that ships, beside the teacher's at fp32."""
    batches = open_reader(split, teacher.spec, torch.device("cpu")).batches(split.most_scored)
    expected, actual = onnx_predictor(export_baseline(teacher), device), onnx_predictor(shipped, device)
    logits = ((actual(batch.inputs), expected(batch.inputs), batch.targets) for batch in track(batches, "scoring"))
    return score(logits, teacher.spec.labels)


def onnx_predictor(exported: Bundle | Stored, device: str) -> Predictor:
    assert exported.onnx is not None
    yield_gpu_memory()
    session = open_session(exported.onnx, device, torch.get_num_threads())

    def run(inputs: Inputs) -> torch.Tensor:
        (logits,) = session.run([OUTPUT], with_blank_cache(session, inputs.arrays()))
        return inputs.predicting(torch.from_numpy(logits))

    # Dynamic int8 scales by the whole batch, which would make a sample's result depend on its neighbours.
    if exported.precision == "int8" and b"DynamicQuantize" in exported.onnx:
        return lambda inputs: torch.cat([run(sample) for sample in inputs.each()])
    return run


class Judge:
    """Scores candidates on held-out training data."""

    def __init__(self, teacher: Bundle, feed: Feed) -> None:
        self._feed, self._labels = feed, teacher.spec.labels
        self._expected = _teacher_logits(teacher, feed)

    def __call__(self, model: nn.Module) -> Evaluation:
        with evaluating(model):
            return self._score(lambda inputs: infer(model, inputs, self._feed).compute())

    def score_file(self, exported: Bundle, device: str) -> Evaluation:
        return self._score(onnx_predictor(exported, device))

    def teacher_quality(self) -> Quality:
        return measure_quality(((logits.compute(), truth) for logits, truth in self._expected), self._labels)

    def teacher_answers(self) -> set[int]:
        return {answer for logits, _ in self._expected for answer in logits.compute().argmax(1).tolist()}

    @torch.no_grad()
    def _score(self, predictor: Predictor) -> Evaluation:
        batches = zip(self._feed.holdout, self._expected, strict=True)
        return score(((predictor(x.inputs), logits.compute(), truth) for x, (logits, truth) in batches), self._labels)


# Most stages judge, and in one process they share the teacher's pass.
@cached(LRUCache(1), key=lambda teacher, feed: (teacher.digest, feed.data.digest))
def _teacher_logits(teacher: Bundle, feed: Feed) -> list[tuple[Logits, torch.Tensor | None]]:
    model = folded_copy(teacher, feed.device)
    return [(infer(model, batch.inputs, feed), batch.targets) for batch in feed.holdout]


@torch.no_grad()
def infer(model: nn.Module, inputs: Inputs, feed: Feed) -> Logits:
    with autocast(feed.mixed_precision, feed.device):
        return predict(model, inputs)
