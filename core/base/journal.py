from pydantic import Field

from slimgate.core.base.record import Record


class Journal(Record):
    """What a stage measured: curves of (step, value), and single figures."""

    curves: dict[str, list[tuple[int, float]]] = Field(default_factory=dict)
    summary: dict[str, float] = Field(default_factory=dict)

    def add(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self.curves.setdefault(name, []).append((step, value))
