"""The last two steps, which are never cached: MLflow may have changed since."""

from typing import Annotated, Any

from mlflow import MlflowClient
from zenml import get_step_context, step

from slimgate.core.base.journal import Journal
from slimgate.core.base.progress import heading
from slimgate.core.config.recipe import Recipe
from slimgate.core.data.dataset import Split, TrainingData
from slimgate.core.measure.benchmark import Benchmark
from slimgate.core.measure.latency_profile import LatencyProfile
from slimgate.core.measure.throughput import Throughput
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.scores import Evaluation
from slimgate.core.models.source import TeacherSource
from slimgate.core.pruning.known import BEGAN_WITH, Findings
from slimgate.core.reports.contest import Promotion
from slimgate.core.reports.origin import with_origin
from slimgate.core.reports.pick import Pick, what_ships
from slimgate.core.reports.report import CUT, EXPORT, TEACHER, Report
from slimgate.core.reports.start import Start
from slimgate.core.reports.verdict import build_report
from slimgate.core.reports.wording import with_next_step
from slimgate.core.run.table import STAGES
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.steps import materializers  # noqa: F401  The import registers them.
from slimgate.steps.alerts import alert_of
from slimgate.steps.boundary import step_boundary
from slimgate.steps.champion import Outset
from slimgate.steps.checkpoints import remove_checkpoints
from slimgate.steps.code import Code
from slimgate.steps.context import run_identity, step_outcomes
from slimgate.steps.skipping import Skipped
from slimgate.steps.tracking import runs, tags
from slimgate.steps.tracking.lineage import lineage_of
from slimgate.steps.tracking.promotion import consider
from slimgate.steps.tracking.versions import model_name, register

_CURVE_NAMES = {TEACHER: "train_teacher", CUT: "pruned", "fine-tune": "finetune"}
_OptionalJournal = Journal | Skipped | None


@step(enable_cache=False)
def publish(
    recipe: Recipe,
    shipped: Bundle | Skipped,
    precision: PrecisionPlan | Skipped,
    pruned_timing: Benchmark | Skipped,
    timing: Benchmark | Skipped,
    evaluation: Evaluation | Skipped,
    source: TeacherSource,
    data: TrainingData,
    reporting: Split,
    code: Code,
    teacher_history: Journal,
    cut_history: Journal | Skipped,
    finetune_history: Journal | Skipped,
    export_history: Journal | Skipped,
    mlflow_run_id: str | None = None,
    profile: LatencyProfile | Skipped | None = None,
    search_history: _OptionalJournal = None,
    sparsity_history: _OptionalJournal = None,
    masked_history: _OptionalJournal = None,
    qat_history: _OptionalJournal = None,
    throughput: Throughput | Skipped | None = None,
    pick: Pick | Skipped | None = None,
    outset: Outset | None = None,
) -> Annotated[Report, "report"]:
    """Logs into a new MLflow run or, if the caller has opened one and will end it, into that."""
    given: dict[str, Any] = {name: None if isinstance(x, Skipped) else x for name, x in locals().items()}
    heading("Publishing to MLflow")
    stages = {stage.journal: x for stage in STAGES if stage.journal and (x := given.get(stage.artifacts[-1]))}
    if outset and outset.kept:
        report = outset.kept.model_copy(update={"start": outset.start, "promotion": None})
    else:
        measured = (given[name] for name in ("shipped", "precision", "pruned_timing", "timing", "evaluation"))
        student, plan, cut_timing, final_timing, scores = measured
        rest = (stages, given["profile"], given["throughput"], given["pick"])
        report = build_report(recipe.target, student, plan, cut_timing, final_timing, scores, *rest)
        if given["pick"] and given["pick"].decision.replacement:
            stages[EXPORT] = given["pick"].decision.replacement.export
        if outset and outset.start:
            report = report.model_copy(update={"start": _as_it_went(outset.start, stages[CUT])})
    report = with_origin(report.model_copy(update=step_outcomes()), recipe, source, data, reporting)
    lineage = lineage_of(recipe, source, data, reporting, code, report.hardware) | {
        "slimgate.workload": str(report.workload),
        "slimgate.zenml_run": str(get_step_context().pipeline_run.id),
        "slimgate.precision": report.precision,
        tags.VERDICT: "met" if report.target_met else "missed: " + "; ".join(report.missed),
    }
    lineage |= {tags.REPORTING_SETS: outset.reporting_sets_sha256} if outset else {}
    journals = {_CURVE_NAMES.get(stage, stage): history for stage, history in stages.items()}

    identity = run_identity(get_step_context().pipeline_run)
    with step_boundary(), runs.joined(mlflow_run_id, recipe, *identity) as run_id:
        remove_checkpoints()
        if report.start and report.start.route == "kept":
            version = str(report.start.version)
        else:
            name, model = model_name(recipe), what_ships(given["shipped"], given["pick"])
            findings = _findings(outset, given["profile"], model, report, stages[CUT])
            version = f"models:/{name}/{register(run_id, name, model, report, recipe, lineage, findings)}"
        report = with_next_step(report.model_copy(update={"mlflow_run_id": run_id, "registered_model": version}))
        runs.log_splits(run_id, {"train": data.train, "holdout": data.holdout, "reporting": reporting})
        runs.log_figures(run_id, report, journals)
        runs.log_report(run_id, report)
        MlflowClient().log_dict(run_id, code.libraries, "libraries.json")
        # The version's tag comes last, as the next run takes it for a sign that all this is there.
        began = {tags.START: report.start.model_dump_json(include={"route", "version"})} if report.start else {}
        runs.set_tags(run_id, lineage | began | {tags.VERSION: version})
    return report


def _as_it_went(start: Start, cut: Journal) -> Start:
    """The search was offered the champion's findings, and may have found no use for them."""
    if start.version is None:
        return start
    route = {1: "plan", 2: "weights"}.get(int(cut.summary.get(BEGAN_WITH, 0)), "scratch")
    sentence = (
        "The search began from scratch."
        if route == "scratch"
        else f"The search began with the {route} of {start.version}."
    )
    return start.model_copy(update={"route": route, "why": f"{start.why} {sentence}".strip()})


def _findings(
    outset: Outset | None, profile: LatencyProfile | None, shipped: Bundle, report: Report, cut: Journal
) -> Findings | None:
    if not (outset and profile):
        return None
    is_the_student = CUT in [stage.name for stage in report.history]
    # A student that began with trained weights keeps the figure of the cut that they came from.
    untrained_kl = cut.summary.get("untrained_kl", cut.summary.get("holdout_kl"))
    return Findings(
        teacher_layout=outset.teacher_layout,
        teacher_weights=outset.teacher_weights,
        profile=profile,
        form=shipped.spec.form,
        plan=shipped.spec.plan,
        untrained_kl=untrained_kl if is_the_student and report.target_met else None,
    )


@step(enable_cache=False)
def promote(
    recipe: Recipe, report: Report, teacher: Bundle, reporting: Split | Skipped, code: Code
) -> Annotated[Report, "final_report"]:
    run_id, (_, name, number) = str(report.mlflow_run_id), str(report.registered_model).split("/")
    with step_boundary():
        if isinstance(reporting, Skipped):
            reason = "it still meets the target and the limit, and has not drifted"
            promotion = Promotion(decision="kept", reason=reason, champion=int(number))
        else:
            heading("Deciding on promotion")
            promotion = consider(name, int(number), recipe, teacher, reporting)
        outcomes = step_outcomes()
        seconds = round(sum(outcomes["step_seconds"].values()), 1)
        origin = report.origin and report.origin.model_copy(update={"run_seconds": seconds})
        report = with_next_step(report.model_copy(update=outcomes | {"promotion": promotion, "origin": origin}))
        runs.set_tags(run_id, {tags.DECISION: promotion.decision, tags.REASON: promotion.reason})
        runs.log_report(run_id, report)
    alert_of(report, recipe.promotion)
    return report
