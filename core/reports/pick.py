"""What the last stage of the search decided: the student ships, or an untrained candidate does in its place."""

from dataclasses import dataclass
from pathlib import Path

from slimgate.core.base.journal import Journal, Shortcut
from slimgate.core.base.record import Record
from slimgate.core.measure.benchmark import Benchmark
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.scores import Evaluation
from slimgate.core.runtimes.quantize import PrecisionPlan

_DECISION = "decision.json"


class Replacement(Record):
    """The verdict on the candidate that ships, and why the student does not."""

    reason: str
    precision: PrecisionPlan
    export: Journal
    timing: Benchmark
    evaluation: Evaluation


class Decision(Record):
    shortcuts: list[Shortcut]  # Every untrained candidate that the run has measured.
    replacement: Replacement | None = None


@dataclass(frozen=True)
class Pick:
    decision: Decision
    bundle: Bundle | None = None  # Only a replacement is held here, or the student would be stored twice.

    def save(self, folder: Path) -> None:
        (folder / _DECISION).write_text(self.decision.model_dump_json(), encoding="utf-8")
        if self.bundle:
            self.bundle.save(folder)

    @classmethod
    def open(cls, folder: Path) -> "Pick":
        decision = Decision.model_validate_json((folder / _DECISION).read_bytes())
        return cls(decision, Bundle.open_sharing(folder) if decision.replacement else None)


def what_ships(student: Bundle, pick: Pick | None) -> Bundle:
    return pick.bundle if pick and pick.bundle else student
