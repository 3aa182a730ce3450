"""Name a report's teacher, data and date."""

from datetime import UTC, datetime

from slimgate.core.base.hashing import hash_parts
from slimgate.core.config.recipe import Recipe
from slimgate.core.data.dataset import Split, TrainingData
from slimgate.core.models.bundle import Origin
from slimgate.core.models.source import TeacherSource
from slimgate.core.reports.report import Report
from slimgate.core.reports.wording import what_was_done


def hash_data(data: TrainingData, reporting: Split) -> str:
    return hash_parts([data.train.digest, data.holdout.digest, reporting.digest])


def count_samples(data: TrainingData, reporting: Split) -> dict[str, int]:
    return {"train": len(data.train.samples), "holdout": len(data.holdout.samples), "reporting": len(reporting.samples)}


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def with_origin(report: Report, recipe: Recipe, source: TeacherSource, data: TrainingData, reporting: Split) -> Report:
    """The run's time is that of the report's steps."""
    origin = Origin(
        teacher=source.origin.id,
        teacher_sha256=source.weights_sha256,
        data=recipe.data.path,
        data_sha256=hash_data(data, reporting),
        samples=count_samples(data, reporting),
        date=now(),
        run_seconds=round(sum(report.step_seconds.values()), 1),
        summary=what_was_done(report),
    )
    return report.model_copy(update={"origin": origin})
