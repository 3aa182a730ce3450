"""How good a model is, against the labels and against its teacher."""

import math

from pydantic import Field

from slimgate.core.base.journal import Shortcut
from slimgate.core.base.record import Record

TOP1, AGREEMENT = "top-1", "agreement"
# The first is in points of the metric, and the second in percent of the perplexity.
_NEGLIGIBLE_DROP, _NEGLIGIBLE_RISE = 0.5, 1.0
_NOISY_DROP = 5.0  # However few the samples, a larger drop is not put down to them.
LEAST_SKILL = 0.1  # The share of the way from chance to perfect that a teacher must cover.


class Quality(Record):
    """Scores are in points, and shares run from 0 to 1. A language model's labels are the next tokens."""

    metric: str | None = None  # Without labels, the metric compares with the teacher.
    score: float | None = None
    other_scores: dict[str, float] | None = None
    # Of a model that chooses a class or a token, if there are labels.
    accuracy: float | None = None
    top5: float | None = None
    per_class: dict[str, float] | None = None
    cross_entropy: float | None = None
    perplexity: float | None = None
    # Of a language model, the mean probability of rare tokens from earlier in the text when they return.
    recall: float | None = Field(default=None, exclude_if=lambda recall: recall is None)
    # Of a model that writes text, the outputs that loop or never end.
    endless: int | None = Field(default=None, exclude_if=lambda endless: endless is None)

    @property
    def own_score(self) -> float | None:
        """Gives the score, unless it only repeats the accuracy or the agreement."""
        return None if self.metric in (TOP1, AGREEMENT) else self.score

    @property
    def named_scores(self) -> dict[str, float]:
        """All but the accuracy and the agreement."""
        return {} if self.own_score is None else {str(self.metric): self.own_score, **(self.other_scores or {})}

    def scores_in_words(self) -> str:
        return " and ".join(f"a {name} of {score:.1f}" for name, score in self.named_scores.items())

    def holdout_figures(self) -> dict[str, float]:
        figures = {"holdout_accuracy": self.accuracy, "holdout_perplexity": self.perplexity}
        figures["holdout_score"] = self.own_score
        return {name: value for name, value in figures.items() if value is not None}


class FurtherScore(Record):
    """A score beside that of the reporting split, to which a limit applies too."""

    where: str  # This may be "on the teacher's index", for example.
    metric: str
    teacher: float
    student: float
    max_drop: float | None = None  # Without one of its own, the run's limit holds.

    @property
    def drop(self) -> float:
        return round(self.teacher - self.student, 6)

    def __str__(self) -> str:
        return f"{self.metric} {self.where} dropped by {self.drop:.2f} points"


class ChatScores(Record):
    """The scores of an instruct model on the built-in questions."""

    answers: int
    kl: float  # Along the teacher's answers.
    teacher_loops: int  # The answers that repeat themselves.
    student_loops: int

    def __str__(self) -> str:
        return (
            f"on {self.answers} chat answers the KL is {self.kl:.3f}; "
            f"{self.student_loops} of the student's loop, and {self.teacher_loops} of the teacher's"
        )


class ClassLoss(Record):
    """A class on which the student is worse than its teacher by more than chance explains."""

    name: str
    samples: int
    teacher: float  # The shares that are right.
    student: float


class Disagreement(Record):
    """A sample on which the student is far from its teacher."""

    sample: str  # Its name in the data.
    divergence: float
    teacher: str  # The two answers, where the task has words for them.
    student: str
    label: str = ""
    text: str = ""  # Its start.
    thumbnail: str = ""  # A JPEG in base64.
    # The same of the photo with the teacher's objects or mask on it, and with the student's.
    pictures: list[str] = Field(default=[], exclude_if=lambda pictures: not pictures)


class Evaluation(Record):
    samples: int  # What the metric averages over: predictions, tokens, pairs or queries.
    teacher: Quality
    student: Quality
    agreement: float
    kl: float
    # This is in points. Where the teacher gives probabilities, they stand in for the truth, which is steadier than a
    # count.
    expected_drop: float
    drop_interval: tuple[float, float] | None = None
    blind_spot: str | None = None  # Why these samples could not expose a useless student.
    further: list[FurtherScore] = []
    kept_on_unlike_text: float | None = None  # The share of the teacher's variation there that the student follows.
    class_losses: list[ClassLoss] | None = None  # None for a task that has no classes, or without labels.
    # Only the verdict has these three.
    chats: ChatScores | None = Field(default=None, exclude_if=lambda chats: chats is None)
    kl_error: float | None = None  # The standard error of `kl`.
    disagreements: list[Disagreement] = []

    @property
    def drop(self) -> float:
        """Points of the metric that were lost."""
        if self.teacher.own_score is not None and self.student.own_score is not None:
            return round(self.teacher.own_score - self.student.own_score, 6)
        if self.teacher.accuracy is None or self.student.accuracy is None:
            return round(100 * (1 - self.agreement), 6)
        return round(100 * (self.teacher.accuracy - self.student.accuracy), 6)

    @property
    def largest_drop(self) -> float:
        """Gives the largest drop among all the scores to which a limit applies."""
        return max([self.drop, *(score.drop for score in self.further)])

    @property
    def likely_drop(self) -> float:
        """The steady estimate of the largest drop, unless the labels prove that more is lost."""
        # Without labels, every changed answer counts as lost, however unsure the teacher was.
        proven = self.drop_interval[0] if self.drop_interval and self.student.metric != AGREEMENT else self.drop
        return max([self.expected_drop, proven, *(score.drop for score in self.further)])

    @property
    def is_negligible(self) -> bool:
        """Whether the loss is too small to be worth any search or training."""
        is_near = self.likely_drop <= _NEGLIGIBLE_DROP and self.perplexity_rise <= _NEGLIGIBLE_RISE
        return is_near and not self.has_more_endless

    @property
    def has_more_endless(self) -> bool:
        """Whether more of the student's outputs loop or never end than of the teacher's."""
        return (self.student.endless or 0) > (self.teacher.endless or 0)

    @property
    def may_be_negligible(self) -> bool:
        """Whether these samples cannot show that the loss is more than negligible."""
        least = self.drop_interval[0] if self.drop_interval else self.drop
        return least <= _NEGLIGIBLE_DROP and self.likely_drop <= _NOISY_DROP

    @property
    def perplexity_rise(self) -> float:
        """Gives the rise in percent of the teacher's perplexity."""
        before, after = self.teacher.perplexity, self.student.perplexity
        return 100 * (after / before - 1) if before and after else 0.0

    def holdout_figures(self) -> dict[str, float]:
        return {"holdout_kl": self.kl, "holdout_agreement": self.agreement, **self.student.holdout_figures()}

    def beside(self, title: str, other: "Evaluation") -> "Evaluation":
        """Adds the scores on other data to these."""

        def joined(own: Quality, more: Quality) -> Quality:
            scores = {f"{title}: {name}": points for name, points in more.named_scores.items()}
            return own.model_copy(update={"other_scores": (own.other_scores or {}) | scores})

        both = {"teacher": joined(self.teacher, other.teacher), "student": joined(self.student, other.student)}
        return self.model_copy(update=both)

    def as_shortcut(self, name: str, speedup: float) -> Shortcut:
        quality = {"accuracy": self.student.accuracy, "score": self.student.own_score}
        return Shortcut(name=name, speedup=speedup, kl=self.kl, agreement=self.agreement, **quality)


def drop_interval(lost: int, won: int, samples: int, can_win: bool) -> tuple[float, float]:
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
