"""Score a model against labels and against its teacher."""

from collections.abc import Iterable

import torch
from torch import nn

from slimgate.core.data.dataset import Split
from slimgate.core.data.feed import Feed, Reader
from slimgate.core.export.bundle import Bundle
from slimgate.core.export.onnx_file import export_onnx
from slimgate.core.latency.onnx_runtime import INPUT, open_session
from slimgate.core.progress import track
from slimgate.core.record import Record
from slimgate.core.training.losses import kl_divergence
from slimgate.core.training.modes import autocast, evaluating


class Quality(Record):
    """Shares from 0 to 1, or None without labels."""

    accuracy: float | None = None
    top5: float | None = None
    per_class: dict[str, float] | None = None


class Evaluation(Record):
    samples: int
    teacher: Quality
    student: Quality
    agreement: float
    kl: float

    @property
    def drop(self) -> float:
        """Points of top-1 that were lost or, without labels, points of disagreement."""
        if self.teacher.accuracy is None or self.student.accuracy is None:
            return round(100 * (1 - self.agreement), 6)
        return round(100 * (self.teacher.accuracy - self.student.accuracy), 6)

    def holdout_figures(self) -> dict[str, float]:
        figures = {"holdout_kl": self.kl, "holdout_agreement": self.agreement}
        return figures if self.student.accuracy is None else figures | {"holdout_accuracy": self.student.accuracy}


def evaluate(teacher: Bundle, shipped: Bundle, split: Split, device: str) -> Evaluation:
    """Score the ONNX file that ships, beside the teacher's at fp32."""
    labels = teacher.spec.labels
    reader = Reader(split, teacher.spec.preprocessing, labels, torch.device("cpu"))
    expected, actual = (
        onnx_logits(exported, (batch.inputs for batch in track(reader, f"scoring the {role}")), device)
        for role, exported in (("teacher", export_onnx(teacher)), ("student", shipped))
    )
    return score(actual, expected, reader.labels(split.samples), labels)


def score(student: torch.Tensor, teacher: torch.Tensor, truth: torch.Tensor | None, labels: list[str]) -> Evaluation:
    if not student.isfinite().all():
        raise RuntimeError("The student's logits are not finite.")
    return Evaluation(
        samples=len(student),
        teacher=measure_quality(teacher, truth, labels),
        student=measure_quality(student, truth, labels),
        agreement=_share(student.argmax(1) == teacher.argmax(1)),
        kl=kl_divergence(student, teacher).item(),
    )


def measure_quality(logits: torch.Tensor, truth: torch.Tensor | None, labels: list[str]) -> Quality:
    if truth is None:
        return Quality()
    truth = truth.to(logits.device)
    correct = logits.argmax(1) == truth
    return Quality(
        accuracy=_share(correct),
        top5=_share((logits.topk(min(5, len(labels))).indices == truth[:, None]).any(1)),
        per_class={labels[output]: _share(correct[truth == output]) for output in truth.unique().tolist()},
    )


def onnx_logits(exported: Bundle, batches: Iterable[torch.Tensor], device: str) -> torch.Tensor:
    assert exported.onnx is not None
    session = open_session(exported.onnx, device, torch.get_num_threads())
    # Dynamic int8 scales by the whole batch, which would make an image's result depend on its neighbours.
    alone = exported.precision == "int8" and exported.structure.int8 == "dynamic"
    parts = (part for batch in batches for part in (batch.split(1) if alone else [batch]))
    return torch.cat([torch.from_numpy(session.run(None, {INPUT: x.cpu().contiguous().numpy()})[0]) for x in parts])


def holdout_logits(model: nn.Module, feed: Feed) -> torch.Tensor:
    with torch.no_grad(), evaluating(model), autocast("auto", feed.device):
        return torch.cat([model(batch.inputs).float() for batch in feed.holdout])


class Judge:
    """Scores candidates on held-out training data. The teacher's logits are computed once."""

    def __init__(self, teacher: Bundle, feed: Feed) -> None:
        self._feed = feed
        self._labels = teacher.spec.labels
        self.expected = holdout_logits(teacher.working_copy(feed.device), feed)

    def __call__(self, model: nn.Module) -> Evaluation:
        return self.score(holdout_logits(model, self._feed))

    def file_logits(self, exported: Bundle, device: str) -> torch.Tensor:
        return onnx_logits(exported, (batch.inputs for batch in self._feed.holdout), device)

    def score_file(self, exported: Bundle, device: str) -> Evaluation:
        return self.score(self.file_logits(exported, device))

    def score(self, logits: torch.Tensor) -> Evaluation:
        return score(logits.to(self.expected.device), self.expected, self._feed.holdout_labels, self._labels)


def _share(hits: torch.Tensor) -> float:
    return int(hits.sum()) / len(hits)
