"""What the tasks share that choose one of their logits. The logits stream through, and a few numbers stay."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn import functional

from slimgate.core.feeding.inference import chunks
from slimgate.core.models.scores import AGREEMENT, TOP1, ClassLoss, Evaluation, Quality, drop_interval
from slimgate.core.tasks.measured import signs
from slimgate.core.tasks.plugin import TaskPlugin

_FALSE_DISCOVERIES = 0.05


class Choice(TaskPlugin):
    keys: tuple[str, ...] = (
        *("search.temperature", "finetune.temperature", "finetune.final_temperature", "finetune.label_loss"),
    )

    def divergence(self, student: torch.Tensor, teacher: torch.Tensor, temperature: float) -> torch.Tensor:
        """Scaled by the squared temperature, which keeps the gradient's size as the temperature changes."""
        return kl_by_row(student.float() / temperature, teacher.float() / temperature).mean() * temperature**2

    def direction(self, predictions: torch.Tensor, temperature: float, generator: torch.Generator) -> torch.Tensor:
        probabilities = (predictions.detach() / temperature).softmax(1)
        noise = probabilities.sqrt() * signs(probabilities, generator)
        return noise - probabilities * noise.sum(1, keepdim=True)

    def label_loss(self, predictions: torch.Tensor, targets: Any, smoothing: float = 0.0) -> torch.Tensor:
        return functional.cross_entropy(predictions, targets, label_smoothing=smoothing)

    def score(
        self, batches: Iterable[tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]], labels: list[str]
    ) -> Evaluation:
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
            drop_interval=drop_interval(
                int((extra_hits < 0).sum()), int((extra_hits > 0).sum()), len(extra_hits), truth is not None
            ),
            blind_spot=blind_spot,
            teacher=_agreeing(1.0) if truth is None else teacher_quality,
            student=_agreeing(both.mean("agrees")) if truth is None else students.quality(labels),
            agreement=both.mean("agrees"),
            kl=both.mean("kl"),
            expected_drop=100 * both.mean("loss"),
            class_losses=self._class_losses(students, teachers, labels) if labels and truth is not None else None,
        )

    def _class_losses(self, students: "_Tally", teachers: "_Tally", labels: list[str]) -> list[ClassLoss]:
        """The worst first. Each class gets a sign test, and Benjamini and Hochberg's correction covers their number."""
        from scipy import stats

        truth, ours, theirs = students["truth"], students["top1"], teachers["top1"]

        def by_class(chosen: torch.Tensor) -> list[int]:
            return truth[chosen].bincount(minlength=len(labels)).tolist()

        samples, lost, won = by_class(truth >= 0), by_class(theirs & ~ours), by_class(ours & ~theirs)
        present, right = [x for x in range(len(labels)) if samples[x]], by_class(theirs)
        chances = stats.binom.sf([lost[x] - 1 for x in present], [lost[x] + won[x] for x in present], 0.5)
        losses = [
            ClassLoss(
                name=self.class_title(labels[x]),
                samples=samples[x],
                teacher=right[x] / samples[x],
                student=(right[x] - lost[x] + won[x]) / samples[x],
            )
            for x, chance in zip(present, stats.false_discovery_control(chances), strict=True)
            if chance <= _FALSE_DISCOVERIES
        ]
        return sorted(losses, key=lambda loss: loss.student - loss.teacher)

    def quality(self, batches: Iterable[tuple[torch.Tensor, torch.Tensor | None]], labels: list[str]) -> Quality:
        tally = _Tally()
        for logits, truth in batches:
            if truth is not None:
                for part in chunks(*logits.shape):
                    tally.judge(logits[part].log_softmax(1), truth[part])
        return tally.quality(labels)


def kl_by_row(student: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
    terms = functional.kl_div(student.log_softmax(-1), teacher.log_softmax(-1), reduction="none", log_target=True)
    return terms.sum(-1)


def _agreeing(share: float) -> Quality:
    return Quality(metric=AGREEMENT, score=100 * share)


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
            metric=TOP1,
            score=100 * self.mean("top1"),
            accuracy=self.mean("top1"),
            top5=self.mean("top5"),
            per_class={labels[output]: correct[truth == output].mean().item() for output in present} or None,
            cross_entropy=self.mean("surprise"),
            perplexity=None if labels else math.exp(self.mean("surprise")),
        )
