from pydantic import Field

from slimgate.core.base.record import Record


class Shortcut(Record):
    """What a user could do instead, as it was timed and as it scored on held-out data."""

    name: str
    speedup: float
    kl: float
    agreement: float
    accuracy: float | None = None
    score: float | None = None  # Of a task that has no accuracy.


class Journal(Record):
    """What a stage measured: curves of (step, value), and single figures."""

    curves: dict[str, list[tuple[int, float]]] = Field(default_factory=dict)
    summary: dict[str, float] = Field(default_factory=dict)
    shortcuts: list[Shortcut] = []

    def add(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self.curves.setdefault(name, []).append((step, value))
