"""The step that looks at the champion before a search. It is never cached, as the registry may have changed."""

from typing import Annotated

from zenml import step

from slimgate.core.base.hardware import Hardware
from slimgate.core.base.hashing import hash_parts
from slimgate.core.base.progress import log
from slimgate.core.base.record import Record
from slimgate.core.config.recipe import Recipe
from slimgate.core.data.copies import unseen_part
from slimgate.core.data.dataset import Split, TrainingData
from slimgate.core.measure.reporting_sets import ReportingSets
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.source import TeacherSource
from slimgate.core.pruning.known import Known, hash_layout
from slimgate.core.reports.report import Report
from slimgate.core.reports.start import Start
from slimgate.steps import materializers  # noqa: F401  The import registers them.
from slimgate.steps.boundary import step_boundary
from slimgate.steps.code import Code
from slimgate.steps.outset import Beginning, Situation, decide
from slimgate.steps.skipping import SKIPPED, Skipped
from slimgate.steps.tracking import tags
from slimgate.steps.tracking.lineage import lineage_of


class Outset(Record):
    """What `publish` needs to know of how the run began."""

    start: Start | None  # None if the run does not look at the registry.
    kept: Report | None
    teacher_layout: str
    teacher_weights: str
    reporting_sets_sha256: str


@step(enable_cache=False)
def check_champion(
    recipe: Recipe,
    source: TeacherSource,
    teacher: Bundle,
    untaught: bool,
    data: TrainingData,
    reporting: Split,
    code: Code,
    hardware: Hardware,
    looks: bool,
    sets: ReportingSets | None = None,
) -> tuple[
    Annotated[Outset, "outset"],
    Annotated[Known, "known"],
    Annotated[TrainingData | Skipped, "searched_data"],
    Annotated[Split | Skipped, "judged_data"],
]:
    """Later steps take their data from here, so they are skipped if the champion is kept."""
    with step_boundary():
        of_sets = hash_parts(split.digest for _, split, _ in (sets.sets if sets else ()))
        lineage = lineage_of(recipe, source, data, reporting, code, hardware) | {tags.REPORTING_SETS: of_sets}
        now = Situation(recipe, teacher, data, reporting, sets, lineage, untaught)
        beginning = decide(now) if looks else Beginning(Start())
    outset = Outset(
        start=beginning.start if looks else None,
        kept=beginning.kept,
        teacher_layout=hash_layout(teacher),
        teacher_weights=now.teacher_weights,
        reporting_sets_sha256=of_sets,
    )
    known = beginning.known
    if beginning.kept:
        log.info("%s", beginning.start.why)
        return outset, known, SKIPPED, SKIPPED
    if known.student:
        # What the champion was trained on must not count in the verdict on its successor.
        if not (unseen := unseen_part(reporting, known.student.seen)).samples:
            return outset, Known(known.findings), data, reporting
        data, reporting = data.model_copy(update={"seen_before": known.student.seen.hex()}), unseen
    return outset, known, data, reporting
