"""What the tasks share that are judged by the order which their outputs give, and not row by row."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from slimgate.core.base.errors import InputError
from slimgate.core.base.hashing import hash_parts
from slimgate.core.base.progress import log
from slimgate.core.data.batch import Batch, Inputs
from slimgate.core.data.dataset import Sample, Split
from slimgate.core.data.ranked_reader import Truth
from slimgate.core.data.sources import Contents
from slimgate.core.models.bundle import Bundle, ModelSpec
from slimgate.core.models.feed import Feed
from slimgate.core.models.inference import held_out_quality
from slimgate.core.models.scores import Evaluation, Quality
from slimgate.core.models.source import TeacherSource
from slimgate.core.models.task import Predictor, Task
from slimgate.core.tasks.text import TEXT_KEYS, build_text_teacher, text_axes, with_bias

_RESAMPLES = 500


@dataclass(frozen=True)
class Measure:
    name: str
    items: np.ndarray  # Independent of each other: one for each query, pair or text.
    reduce: Callable[[np.ndarray], Any] = np.mean

    def points(self, drawn: np.ndarray | slice = slice(None)) -> float:
        return 100 * float(np.nan_to_num(self.reduce(self.items[drawn]))) if len(self.items) else 0.0

    def gains_over(self, other: "Measure") -> np.ndarray:
        """A paired bootstrap."""
        rng, count = np.random.default_rng(0), len(self.items)
        draws = (rng.integers(max(1, count), size=count) for _ in range(_RESAMPLES))
        return np.array([self.points(drawn) - other.points(drawn) for drawn in draws])


class Ranking(Task):
    keys: tuple[str, ...] = (*TEXT_KEYS, "data.pair_column", "data.label_column")
    heads: int  # The last layers, whose outputs the model's callers get.
    counted: str  # What has to be there for the order to mean anything.

    @abstractmethod
    def measures(self, rows: np.ndarray, truth: Truth) -> list[Measure]:
        """Against the labels, the task's own metric first. Empty without labels."""

    @abstractmethod
    def likeness(self, rows: np.ndarray, teacher: np.ndarray, truth: Truth) -> Measure:
        """Against the teacher, which itself gets 100 points."""

    def beside_teacher(self, rows: np.ndarray, teacher: np.ndarray, truth: Truth) -> list[Measure]:
        """Further figures of a student."""
        return []

    def hash_samples(self, root: str, samples: list[Sample], max_damaged: float) -> Contents:
        return {sample: hash_parts([sample.role, *sample.texts]) for sample in samples}

    def load_teacher(
        self,
        source: TeacherSource,
        classes: list[str],
        size: int | None,
        keep_all_classes: bool,
        train: bool | str,
        seed: int,
    ) -> tuple[Bundle, bool]:
        if train is True:
            raise InputError(f"train_teacher.enabled is not for {source.architecture.task}: give a trained model.")
        model, architecture, tokenization = build_text_teacher(source, size, seed, self.heads)
        return Bundle(model.eval(), ModelSpec(architecture=architecture, preprocessing=tokenization, labels=[])), False

    def check_teacher(self, teacher: Bundle, feed: Feed, trained_here: bool) -> None:
        if feed.data.holdout.has_truth:
            quality = held_out_quality(teacher, feed)
            log.info("The teacher's %s on held-out data is %.1f.", quality.metric, quality.score)

    def relabel(self, split: Split, spec: ModelSpec) -> tuple[Split, ModelSpec]:
        if not split.has_truth:
            raise InputError(f"{split.root} has no scores or labels, and a bundle has no teacher to agree with.")
        return split, spec

    def score(
        self, batches: Iterable[tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]], labels: list[str]
    ) -> Evaluation:
        (student, teacher), truth = _gather(batches)
        if not np.isfinite(student).all():
            raise FloatingPointError("The student's outputs are not finite.")
        likeness = self.likeness(student, teacher, truth)
        ours = self.measures(student, truth) or [likeness]
        theirs = self.measures(teacher, truth) or [self.likeness(teacher, teacher, truth)]
        ours, theirs = (
            measures + self.beside_teacher(rows, teacher, truth)
            for measures, rows in ((ours, student), (theirs, teacher))
        )
        low, high = np.quantile(theirs[0].gains_over(ours[0]), [0.025, 0.975])
        return Evaluation(
            samples=len(ours[0].items),
            teacher=_quality(theirs),
            student=_quality(ours),
            agreement=likeness.points() / 100,
            kl=float(self.divergence(torch.from_numpy(student), torch.from_numpy(teacher), 1.0)),
            expected_drop=0.0,
            drop_interval=(low, high),
            blind_spot=None
            if len(ours[0].items) > 1 and theirs[0].points() > 0
            else f"there are too few {self.counted}",
        )

    def quality(self, batches: Iterable[tuple[torch.Tensor, torch.Tensor | None]], labels: list[str]) -> Quality:
        (rows,), truth = _gather(batches)
        return _quality(self.measures(rows, truth) or [self.likeness(rows, rows, truth)])

    def contest(
        self, old: Predictor, new: Predictor, teacher: Predictor | None, batches: Iterable[Batch]
    ) -> tuple[str, float, float]:
        models = [old, new, *([teacher] if teacher else [])]
        rows, truth = _gather((*(model(x.inputs) for model in models), x.targets) for x in batches)
        before, after = (self.likeness(x, rows[2], truth) if teacher else self.measures(x, truth)[0] for x in rows[:2])
        chance = (1 + (after.gains_over(before) <= 0).sum()) / (1 + _RESAMPLES)
        return after.name, after.points() - before.points(), float(chance)

    def traced(self, model: Any, inputs: Inputs, has_heads: bool) -> tuple[nn.Module, Inputs]:
        return super().traced(with_bias(model) if has_heads else model, inputs, has_heads)

    def axes(self, inputs: Inputs) -> dict[str, dict[int, str]]:
        return text_axes(inputs, self.output)


def _gather(batches: Iterable[tuple[Any, ...]]) -> tuple[list[np.ndarray], Truth]:
    """Each model's rows, in the order of their split. The last of each batch is its truth."""
    *outputs, labels = zip(*batches, strict=True)
    truth, order = Truth.gather(list(labels))
    return [torch.cat(rows).detach().cpu().numpy()[order] for rows in outputs], truth


def _quality(measures: list[Measure]) -> Quality:
    first, *others = measures
    return Quality(metric=first.name, score=first.points(), other_scores={x.name: x.points() for x in others} or None)
