"""The last two steps, which are never cached: MLflow may have changed since."""

import inspect
from typing import Annotated, Any

from mlflow import MlflowClient
from zenml import get_step_context, step

from slimgate.core.base.hashing import hash_parts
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
from slimgate.core.reports.pick import Pick, what_ships
from slimgate.core.reports.report import CUT, EXPORT, TEACHER, Report, build_report
from slimgate.core.run.table import STAGES
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.steps import materializers  # noqa: F401  The import registers them.
from slimgate.steps.alerts import alert_of
from slimgate.steps.boundary import step_boundary
from slimgate.steps.checkpoints import remove_checkpoints
from slimgate.steps.code import Code
from slimgate.steps.compression import declare
from slimgate.steps.context import run_identity, step_outcomes
from slimgate.steps.tracking import runs, tags
from slimgate.steps.tracking.promotion import consider
from slimgate.steps.tracking.versions import model_name, register

_CURVE_NAMES = {TEACHER: "train_teacher", CUT: "pruned", "fine-tune": "finetune"}


def _taking_every_journal(function: Any) -> Any:
    """ZenML takes no `**`, so each stage of the table that is not named already gets a parameter."""
    signature = inspect.signature(function)
    *named, later = signature.parameters.values()
    names = [x.artifacts[-1] for x in STAGES if x.journal and x.artifacts[-1] not in signature.parameters]
    named += [
        inspect.Parameter(name, later.POSITIONAL_OR_KEYWORD, default=None, annotation=Journal | None) for name in names
    ]
    return declare(function, signature.replace(parameters=named))


@step(enable_cache=False)
@_taking_every_journal
def publish(
    recipe: Recipe,
    shipped: Bundle,
    precision: PrecisionPlan,
    pruned_timing: Benchmark,
    timing: Benchmark,
    evaluation: Evaluation,
    source: TeacherSource,
    data: TrainingData,
    reporting: Split,
    code: Code,
    teacher_history: Journal,
    cut_history: Journal,
    finetune_history: Journal,
    export_history: Journal,
    mlflow_run_id: str | None = None,
    profile: LatencyProfile | None = None,
    search_history: Journal | None = None,
    sparsity_history: Journal | None = None,
    masked_history: Journal | None = None,
    qat_history: Journal | None = None,
    throughput: Throughput | None = None,
    pick: Pick | None = None,
    **later: Journal | None,
) -> Annotated[Report, "report"]:
    """Logs into a new MLflow run or, if the caller has opened one and will end it, into that."""
    given = locals() | later
    heading("Publishing to MLflow")
    stages = {stage.journal: x for stage in STAGES if stage.journal and (x := given.get(stage.artifacts[-1]))}
    report = build_report(
        recipe.target, shipped, precision, pruned_timing, timing, evaluation, stages, profile, throughput, pick
    )
    shipped = what_ships(shipped, pick)
    if pick and pick.decision.replacement:
        stages[EXPORT] = pick.decision.replacement.export
    lineage = {
        "slimgate.teacher": source.origin.id,
        tags.TEACHER: source.weights_sha256 or "random weights",
        tags.DATA_PATH: recipe.data.path,
        tags.DATA: hash_parts([data.train.digest, data.holdout.digest, reporting.digest]),
        "slimgate.recipe_sha256": hash_parts([recipe.model_dump_json()]),
        "slimgate.code_sha256": code.sha256,
        "slimgate.hardware": str(timing.hardware),
        "slimgate.workload": str(timing.workload),
        "slimgate.zenml_run": str(get_step_context().pipeline_run.id),
        "slimgate.precision": report.precision,
        tags.VERDICT: "met" if report.target_met else "missed: " + "; ".join(report.missed),
    }
    journals = {_CURVE_NAMES.get(stage, stage): history for stage, history in stages.items()}

    identity = run_identity(get_step_context().pipeline_run)
    with step_boundary(), runs.joined(mlflow_run_id, recipe, *identity) as run_id:
        remove_checkpoints()
        name = model_name(recipe)
        version = f"models:/{name}/{register(run_id, name, shipped, report, recipe, lineage)}"
        report = report.model_copy(update=step_outcomes() | {"mlflow_run_id": run_id, "registered_model": version})
        runs.set_tags(run_id, lineage | {tags.VERSION: version})
        runs.log_splits(run_id, {"train": data.train, "holdout": data.holdout, "reporting": reporting})
        runs.log_figures(run_id, report, journals)
        runs.log_report(run_id, report)
        MlflowClient().log_dict(run_id, code.libraries, "libraries.json")
    return report


@step(enable_cache=False)
def promote(
    recipe: Recipe, report: Report, teacher: Bundle, reporting: Split, code: Code
) -> Annotated[Report, "final_report"]:
    heading("Deciding on promotion")
    run_id, (_, name, number) = str(report.mlflow_run_id), str(report.registered_model).split("/")
    with step_boundary():
        promotion = consider(name, int(number), recipe, teacher, reporting)
        report = report.model_copy(update=step_outcomes() | {"promotion": promotion})
        runs.set_tags(run_id, {tags.DECISION: promotion.decision, tags.REASON: promotion.reason})
        runs.log_report(run_id, report)
    alert_of(report, recipe.promotion)
    return report
