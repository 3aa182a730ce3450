"""How a run began: what had changed, how the champion does on the new data, and what was taken over from it."""

from typing import Literal

from slimgate.core.base.record import Record

# `kept` means that the run ended with the champion. The others say what the search began with.
Route = Literal["kept", "weights", "plan", "scratch"]


class Score(Record):
    """A version's quality on one state of the data. The registry keeps these, to show it over time."""

    when: str
    teacher_sha256: str
    data_sha256: str
    samples: int
    metric: str | None
    teacher: float | None
    student: float | None
    drop: float | None
    kl: float
    missed: list[str] = []
    drift: str | None = None


class Start(Record):
    # This says in words what has changed since the model's last run. None if it has had none.
    changes: list[str] | None = None
    route: Route = "scratch"
    version: str | None = None  # The champion that was kept, or that the search began with.
    score: Score | None = None  # This is the champion's score on this run's data.
    why: str = ""  # A sentence on the route.

    @property
    def what_changed(self) -> str:
        if self.changes is None:
            return "This is the model's first run."
        return f"Since the last run, {'; '.join(self.changes) or 'nothing has changed'}."
