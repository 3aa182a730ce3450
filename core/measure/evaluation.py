"""Run a model and its teacher over a split, and score them."""

import torch
from torch import nn

from slimgate.core.base.hardware import yield_gpu_memory
from slimgate.core.base.progress import track
from slimgate.core.data.batch import Inputs
from slimgate.core.data.dataset import Split
from slimgate.core.models.bundle import Bundle, Stored
from slimgate.core.models.feed import Feed, open_reader
from slimgate.core.models.inference import evaluating, held_out_logits, infer
from slimgate.core.models.scores import Evaluation
from slimgate.core.models.task import Predictor
from slimgate.core.runtimes.export import export_baseline
from slimgate.core.runtimes.runtime import find_runtime


def evaluate(
    teacher: Bundle, shipped: Bundle, reporting: Split, device: str, runtime: str = "onnxruntime"
) -> Evaluation:
    """Score what ships, beside the teacher at fp32, in the runtime that will serve it."""
    batches = open_reader(reporting, teacher.spec, torch.device("cpu")).batches(reporting.most_scored)
    expected, actual = (
        open_predictor(model, runtime, device) for model in (export_baseline(teacher, runtime), shipped)
    )
    rows = ((actual(batch.inputs), expected(batch.inputs), batch.targets) for batch in track(batches, "scoring"))
    return teacher.spec.task.score(rows, teacher.spec.labels)


def open_predictor(exported: Bundle | Stored, runtime: str, device: str) -> Predictor:
    assert exported.onnx is not None
    yield_gpu_memory()
    predict = find_runtime(runtime).predictor(exported, device, torch.get_num_threads())

    def run(inputs: Inputs) -> torch.Tensor:
        return inputs.predicting(torch.from_numpy(predict(inputs.arrays())))

    # Dynamic int8 scales by the whole batch, which would make a sample's result depend on its neighbours.
    if exported.precision == "int8" and any("DynamicQuantize" in x.op_type for x in exported.onnx.graph().graph.node):
        return lambda inputs: torch.cat([run(sample) for sample in inputs.each()])
    return run


class Judge:
    """Scores candidates on held-out training data."""

    def __init__(self, teacher: Bundle, feed: Feed) -> None:
        self._feed, self._labels = feed, teacher.spec.labels
        self._expected = held_out_logits(teacher, feed)

    def __call__(self, model: nn.Module) -> Evaluation:
        with evaluating(model):
            return self._score(lambda inputs: infer(model, inputs, self._feed).compute())

    def score_file(self, exported: Bundle, runtime: str, device: str) -> Evaluation:
        return self._score(open_predictor(exported, runtime, device))

    @torch.no_grad()
    def _score(self, predictor: Predictor) -> Evaluation:
        batches = zip(self._feed.holdout, self._expected, strict=True)
        return self._feed.task.score(
            ((predictor(x.inputs), logits.compute(), truth) for x, (logits, truth) in batches), self._labels
        )
