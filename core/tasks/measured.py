"""What the tasks share whose metric is taken over a whole split, and not input by input."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from slimgate.core.base.errors import InputError
from slimgate.core.base.progress import log
from slimgate.core.data.batch import Batch, Entry
from slimgate.core.data.dataset import Split
from slimgate.core.feeding.feed import Feed
from slimgate.core.feeding.inference import held_out_logits
from slimgate.core.models.bundle import Bundle, ModelSpec
from slimgate.core.models.scores import LEAST_SKILL, Evaluation, Quality
from slimgate.core.tasks.plugin import Predictor, TaskPlugin

EXPLAINED = "explained variance"  # The variance is that of the teacher's outputs.
_GROUPS = 20
_ENOUGH_TO_TELL = 30  # Items, whether a teacher is above chance.


@dataclass(frozen=True)
class Measure:
    name: str
    items: np.ndarray  # Independent of each other: one for each query, pair or sample.
    reduce: Callable[[np.ndarray], Any] = np.mean
    factor: float = 100

    @classmethod
    def of_counts(cls, name: str, counts: Sequence[tuple[int, int]]) -> "Measure":
        """Each item has its hits and its tries. For an F1, those are twice the matches, and both sides together."""
        return cls(name, np.array(counts), lambda x: x[:, 0].sum() / max(1, x[:, 1].sum()))

    def points(self, chosen: np.ndarray | slice = slice(None)) -> float:
        return self.factor * float(np.nan_to_num(self.reduce(self.items[chosen]))) if len(self.items) else 0.0

    def gain_over(self, other: "Measure") -> tuple[tuple[float, float], float]:
        """The 95% interval, and the chance of so large a gain between equals, from a paired jackknife by groups."""
        from scipy import stats

        gain, count = self.points() - other.points(), min(_GROUPS, len(self.items))
        if count < 2:
            return (-100.0, 100.0), 1.0
        groups = np.random.default_rng(0).permutation(len(self.items)) % count
        gains = [self.points(groups != left_out) - other.points(groups != left_out) for left_out in range(count)]
        error, law = float(np.sqrt((count - 1) * np.var(gains))), stats.t(count - 1)
        reach = float(law.ppf(0.975)) * error
        return (gain - reach, gain + reach), float(law.sf(gain / error)) if error else float(gain <= 0)


class Measured(TaskPlugin):
    """Its readers give an `Entry` for each input. `kept` has what `keep` gave, in the order of the split."""

    counted: str  # What has to be there for the metric to mean anything.

    def keep(self, predictions: torch.Tensor, teacher: torch.Tensor, truth: list[Entry]) -> Iterable[Any]:
        """What the measures need of each input of a batch."""
        return predictions.numpy()

    @abstractmethod
    def measures(self, kept: list[Any], truth: list[Entry]) -> list[Measure]:
        """Against the labels, the task's own metric first. Empty without labels."""

    @abstractmethod
    def likeness(self, kept: list[Any], teacher: list[Any], truth: list[Entry]) -> Measure:
        """Scores against the teacher, which itself gets 100 points."""

    def beside_teacher(self, kept: list[Any], teacher: list[Any], truth: list[Entry]) -> list[Measure]:
        """Further figures of a student."""
        return []

    def chance(self, truth: list[Entry]) -> float | None:
        """The points of a model that knows nothing, where a teacher must be clear of them."""
        return None

    def least_points(self, kept: list[Any], truth: list[Entry]) -> float | None:
        """Below these points, the teacher cannot be meant for this data."""
        chance = self.chance(truth)
        if chance is None or len(self.measures(kept, truth)[0].items) < _ENOUGH_TO_TELL:
            return None
        return chance + LEAST_SKILL * (100 - chance)

    def steady_drop(self, kept: list[Any], teacher: list[Any], points: float, agreement: float) -> float | None:
        """An estimate of the drop from the teacher's `points`, for a metric that few samples cannot show."""
        return None

    def check_teacher(self, teacher: Bundle, feed: Feed, trained_here: bool) -> None:
        passed = ((logits.compute(), truth) for logits, truth in held_out_logits(teacher, feed))
        (kept,), truth = self._gather(passed)
        for measure in self.measures(kept, truth)[:1]:
            points, least = measure.points(), self.least_points(kept, truth)
            log.info("The teacher's %s on held-out data is %.1f.", measure.name, points)
            if least is not None and points < least:
                cause = "Check the labels, and that their names or numbers mean the same to the model."
                cause = "Raise train_teacher.steps, or check the labels." if trained_here else cause
                raise InputError(
                    f"The teacher is near chance on this data: its {measure.name} is {points:.1f}. {cause}"
                )

    def relabel(self, split: Split, spec: ModelSpec) -> tuple[Split, ModelSpec]:
        if not self.has_truth(split):
            raise InputError(f"{split.root} has no scores or labels, and a bundle has no teacher to agree with.")
        return split, spec

    def score(self, batches: Iterable[tuple[torch.Tensor, torch.Tensor, Any]], labels: list[str]) -> Evaluation:
        divergences, sizes = [], []

        def watched(student: torch.Tensor, teacher: torch.Tensor, truth: list[Entry]) -> tuple[Any, ...]:
            if not student.isfinite().all():
                raise FloatingPointError("The student's outputs are not finite.")
            divergences.append(float(self.divergence(student.detach().to(teacher.device), teacher, 1.0)))
            sizes.append(len(student))
            return student, teacher, truth

        (student, teacher), truth = self._gather(watched(*batch) for batch in batches)
        likeness = self.likeness(student, teacher, truth)
        ours = self.measures(student, truth) or [likeness]
        theirs = self.measures(teacher, truth) or [self.likeness(teacher, teacher, truth)]
        can_tell = len(ours[0].items) > 1 and theirs[0].points() != 0
        agreement, points = likeness.points() / 100, theirs[0].points()
        steady = None if ours[0] is likeness else self.steady_drop(student, teacher, points, agreement)
        return Evaluation(
            samples=len(ours[0].items),
            teacher=_quality(theirs + self.beside_teacher(teacher, teacher, truth)),
            student=_quality(ours + self.beside_teacher(student, teacher, truth)),
            agreement=agreement,
            kl=np.average(divergences, weights=sizes),
            expected_drop=points - ours[0].points() if steady is None else steady,
            drop_interval=theirs[0].gain_over(ours[0])[0],
            blind_spot=None if can_tell else f"there are too few {self.counted}",
        )

    def quality(self, batches: Iterable[tuple[torch.Tensor, Any]], labels: list[str]) -> Quality:
        (kept,), truth = self._gather(batches)
        return _quality(self.measures(kept, truth) or [self.likeness(kept, kept, truth)])

    def contest(
        self, old: Predictor, new: Predictor, teacher: Predictor | None, batches: Iterable[Batch]
    ) -> tuple[str, float, float]:
        models = [old, new, *([teacher] if teacher else [])]
        kept, truth = self._gather((*(model(x.inputs) for model in models), x.targets) for x in batches)
        before, after = (self.likeness(x, kept[2], truth) if teacher else self.measures(x, truth)[0] for x in kept[:2])
        return after.name, after.points() - before.points(), after.gain_over(before)[1]

    def _gather(self, batches: Iterable[tuple[Any, ...]]) -> tuple[list[list[Any]], list[Entry]]:
        """A batch has each model's predictions, the teacher's last, and then the truth."""
        found: list[tuple[Any, ...]] = []
        for *outputs, truth in batches:
            outputs = [predictions.detach().cpu() for predictions in outputs]
            found += zip(*(self.keep(predictions, outputs[-1], truth) for predictions in outputs), truth, strict=True)
        *kept, truth = map(list, zip(*sorted(found, key=lambda one: one[-1].number), strict=True))
        return kept, truth


def signs(like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return torch.empty_like(like).bernoulli_(generator=generator).mul_(2).sub_(1)


def measure_spread(outputs: torch.Tensor) -> float:
    """How far an output's values move from sample to sample, as a deviation."""
    outputs = outputs.double()
    return float(outputs.var(0, correction=0).mean().sqrt()) or float(outputs.abs().mean()) or 1.0


def _quality(measures: list[Measure]) -> Quality:
    first, *others = measures
    return Quality(metric=first.name, score=first.points(), other_scores={x.name: x.points() for x in others} or None)
