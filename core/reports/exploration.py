"""The frontier as `slimgate explore` shows it."""

from typing import Self

from slimgate.core.base.record import Record
from slimgate.core.measure.frontier import Candidate, Frontier
from slimgate.core.models.scores import AGREEMENT
from slimgate.core.pruning.planner import NEGLIGIBLE


class Point(Record):
    name: str
    precision: str
    speedup: float
    drop: float  # Points of the metric that are lost on held-out data.
    drop_interval: tuple[float, float] | None
    largest_drop: float  # It is the largest among all scores that have a limit, such as that on an embedder's index.
    perplexity_rise: float  # This is in percent.
    kl: float
    training_helps: bool  # Whether a run would distil this model, and so lose less.

    @classmethod
    def of(cls, candidate: Candidate) -> Self:
        scores = candidate.scores
        return cls(
            name=candidate.name,
            precision=candidate.precision.name,
            speedup=candidate.speedup,
            drop=scores.drop,
            drop_interval=None if candidate.is_teacher else scores.drop_interval,
            largest_drop=scores.largest_drop,
            perplexity_rise=scores.perplexity_rise,
            kl=max(0.0, scores.kl),
            training_helps=not candidate.is_unpruned and scores.kl >= NEGLIGIBLE,
        )


class Exploration(Record):
    metric: str
    teacher_score: float | None
    samples: int
    frontier: list[Point]  # The slowest comes first.

    @classmethod
    def of(cls, frontier: Frontier) -> Self:
        scores = next(candidate.scores for candidate in frontier.candidates if candidate.is_teacher)
        return cls(
            metric=scores.teacher.metric or AGREEMENT,
            teacher_score=scores.teacher.score,
            samples=scores.samples,
            frontier=[Point.of(candidate) for candidate in frontier.undominated()],
        )
