from pydantic import Field

from slimgate.core.base.record import Record

_CLEAR_LEAD = 1.0  # This is in points of the metric.


class Shortcut(Record):
    """What a user could do instead, as it was timed and as it scored on held-out data."""

    name: str
    speedup: float
    kl: float
    agreement: float
    accuracy: float | None = None
    score: float | None = None  # Of a task that has no accuracy.

    @property
    def points(self) -> float:
        share = self.agreement if self.accuracy is None else self.accuracy
        return 100 * share if self.score is None else self.score

    def beats(self, other: "Shortcut") -> bool:
        """Whether this one is clearly better in quality.

        The held-out split is small, so the points and the divergence must both say so.
        """
        return self.points - other.points > _CLEAR_LEAD and self.kl < other.kl


class Journal(Record):
    """What a stage measured: curves of (step, value), and single figures."""

    curves: dict[str, list[tuple[int, float]]] = Field(default_factory=dict)
    summary: dict[str, float] = Field(default_factory=dict)
    shortcuts: list[Shortcut] = []  # Only the stored journals of afbd41d have any.

    def add(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self.curves.setdefault(name, []).append((step, value))
