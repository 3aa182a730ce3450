"""Score logits against labels and against the teacher's. They stream through, a few numbers of each stay."""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch.nn import functional

from slimgate.core.models.predictions import chunks
from slimgate.core.base.record import Record


class Quality(Record):
    """All None without labels. Shares run from 0 to 1. A language model's labels are the next tokens."""

    accuracy: float | None = None
    top5: float | None = None
    per_class: dict[str, float] | None = None
    cross_entropy: float | None = None
    perplexity: float | None = None

    def holdout_figures(self) -> dict[str, float]:
        figures = {"holdout_accuracy": self.accuracy, "holdout_perplexity": self.perplexity}
        return {name: value for name, value in figures.items() if value is not None}


class Evaluation(Record):
    samples: int  # Predictions: for a language model, tokens.
    teacher: Quality
    student: Quality
    agreement: float
    kl: float
    expected_drop: float  # In points, if the teacher's probabilities were the truth.
    drop_interval: tuple[float, float] | None = None
    blind_spot: str | None = None  # Why these samples could not expose a useless student.

    @property
    def drop(self) -> float:
        """Points of top-1 that were lost or, without labels, points of disagreement."""
        if self.teacher.accuracy is None or self.student.accuracy is None:
            return round(100 * (1 - self.agreement), 6)
        return round(100 * (self.teacher.accuracy - self.student.accuracy), 6)

    def holdout_figures(self) -> dict[str, float]:
        return {"holdout_kl": self.kl, "holdout_agreement": self.agreement, **self.student.holdout_figures()}


def score(batches: Iterable[tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]], labels: list[str]) -> Evaluation:
    """Takes the student's logits, the teacher's and the right answers. A language model has no `labels`."""
    students, teachers, both = _Tally(), _Tally(), _Tally()
    for student, teacher, truth in batches:
        if not student.isfinite().all():
            raise FloatingPointError("The student's logits are not finite.")
        for part in chunks(*student.shape):
            actual, expected = (logits[part].to(teacher.device).log_softmax(1) for logits in (student, teacher))
            if truth is not None:
                students.judge(actual, truth[part])
                teachers.judge(expected, truth[part])
            probabilities, choice = expected.exp(), actual.argmax(1)
            both.add(
                answer=expected.argmax(1),
                agrees=choice == expected.argmax(1),
                kl=(probabilities * (expected - actual)).sum(1),
                loss=probabilities.amax(1) - probabilities.gather(1, choice[:, None])[:, 0],
            )
    teacher_quality, blind_spot = teachers.quality(labels), None
    # Without labels, the teacher is always right.
    extra_hits = both["agrees"].int() - 1 if truth is None else students["top1"].int() - teachers["top1"].int()
    if len(teacher_quality.per_class or ()) == 1:
        blind_spot = "all samples are of one class"
    elif both["agrees"].sum() <= both["answer"].bincount().max():
        blind_spot = "a model with one constant answer would agree with the teacher as often"
    return Evaluation(
        samples=len(both["kl"]),
        drop_interval=_drop_interval(
            int((extra_hits < 0).sum()), int((extra_hits > 0).sum()), len(extra_hits), truth is not None
        ),
        blind_spot=blind_spot,
        teacher=teacher_quality,
        student=students.quality(labels),
        agreement=both.mean("agrees"),
        kl=both.mean("kl"),
        expected_drop=100 * both.mean("loss"),
    )


def _drop_interval(lost: int, won: int, samples: int, can_win: bool) -> tuple[float, float]:
    """95%, in points: Wilson's intervals of the two shares, joined as Newcombe does. It holds at counts of zero too."""
    from scipy.stats import binomtest

    def distances(count: int) -> tuple[float, float]:
        low, high = binomtest(count, samples).proportion_ci(method="wilson")
        return count / samples - low, high - count / samples

    def joined(a: float, b: float) -> float:
        # No sample is both lost and won, which makes the two shares vary against each other.
        return math.sqrt(a**2 + b**2 + 2 * a * b * math.sqrt(lost * won / max(1, (samples - lost) * (samples - won))))

    (lost_below, lost_above), (won_below, won_above) = distances(lost), distances(won) if can_win else (0, 0)
    drop = (lost - won) / samples
    return 100 * (drop - joined(lost_below, won_above)), 100 * (drop + joined(lost_above, won_below))


def measure_quality(batches: Iterable[tuple[torch.Tensor, torch.Tensor | None]], labels: list[str]) -> Quality:
    tally = _Tally()
    for logits, truth in batches:
        if truth is not None:
            for part in chunks(*logits.shape):
                tally.judge(logits[part].log_softmax(1), truth[part])
    return tally.quality(labels)


class _Tally:
    def __init__(self) -> None:
        # Plain numbers. Small tensors that outlive their chunk keep the heap from reusing its memory.
        self._columns: dict[str, list[float]] = defaultdict(list)

    def __getitem__(self, name: str) -> torch.Tensor:
        return torch.tensor(self._columns[name])

    def add(self, **values: torch.Tensor) -> None:
        for name, value in values.items():
            self._columns[name].extend(value.tolist())

    def mean(self, name: str) -> float:
        return self[name].double().mean().item()

    def judge(self, log_probabilities: torch.Tensor, truth: torch.Tensor) -> None:
        truth = truth.to(log_probabilities.device)
        best = log_probabilities.topk(min(5, log_probabilities.shape[1])).indices
        surprise = functional.nll_loss(log_probabilities, truth, reduction="none")
        self.add(truth=truth, top1=best[:, 0] == truth, top5=(best == truth[:, None]).any(1), surprise=surprise)

    def quality(self, labels: list[str]) -> Quality:
        if not self._columns:
            return Quality()
        truth, correct = self["truth"], self["top1"].double()
        present = truth.unique().tolist() if labels else []
        return Quality(
            accuracy=self.mean("top1"),
            top5=self.mean("top5"),
            per_class={labels[output]: correct[truth == output].mean().item() for output in present} or None,
            cross_entropy=self.mean("surprise"),
            perplexity=None if labels else math.exp(self.mean("surprise")),
        )
