"""The last two steps, which are never cached: MLflow may have changed since."""

from typing import Annotated

from mlflow import MlflowClient
from zenml import get_step_context, step

from slimgate.core.data.dataset import Split, TrainingData
from slimgate.core.export.bundle import Bundle
from slimgate.core.hashing import hash_parts
from slimgate.core.history import History
from slimgate.core.latency.benchmark import Benchmark
from slimgate.core.latency.profile import Profile
from slimgate.core.models.source import TeacherSource
from slimgate.core.progress import heading
from slimgate.core.recipe import Recipe
from slimgate.core.report import Report, build_report, held_out_by_stage
from slimgate.core.scores import Evaluation
from slimgate.steps.checkpoints import remove_checkpoints
from slimgate.steps.compression import Code
from slimgate.steps.context import run_identity, step_outcomes
from slimgate.steps.tracking import runs, tags
from slimgate.steps.tracking.promotion import consider
from slimgate.steps.tracking.versions import model_name, register


@step(enable_cache=False)
def publish(
    recipe: Recipe,
    shipped: Bundle,
    profile: Profile,
    pruned_timing: Benchmark,
    timing: Benchmark,
    evaluation: Evaluation,
    teacher_history: History,
    search_history: History,
    pruning_history: History,
    finetune_history: History,
    source: TeacherSource,
    data: TrainingData,
    reporting: Split,
    code: Code,
    mlflow_run_id: str | None = None,
) -> Annotated[Report, "report"]:
    """Logs into a new MLflow run or, if the caller has opened one and will end it, into that."""
    heading("Publishing to MLflow")
    remove_checkpoints()
    held_out = held_out_by_stage(teacher_history, pruning_history, finetune_history)
    report = build_report(recipe.target, shipped, profile, timing, evaluation, held_out)
    lineage = {
        "slimgate.teacher": source.origin.id,
        tags.TEACHER: source.weights_sha256 or "random weights",
        "slimgate.data": recipe.data.path,
        tags.DATA: hash_parts([data.train.digest, data.holdout.digest, reporting.digest]),
        "slimgate.recipe_sha256": hash_parts([recipe.model_dump_json()]),
        "slimgate.code_sha256": code.sha256,
        "slimgate.hardware": str(timing.hardware),
        "slimgate.workload": str(timing.workload),
        "slimgate.zenml_run": str(get_step_context().pipeline_run.id),
        "slimgate.precision": report.precision,
        tags.VERDICT: "met" if report.target_met else "missed: " + "; ".join(report.missed),
    }
    histories = {
        "train_teacher": teacher_history,
        "search": search_history,
        "pruned": pruning_history.model_copy(
            update={"summary": pruning_history.summary | {"speedup": pruned_timing.speedup}}
        ),
        "finetune": finetune_history,
    }

    with runs.joined(mlflow_run_id, recipe, *run_identity(get_step_context().pipeline_run)) as run_id:
        name = model_name(recipe)
        version = f"models:/{name}/{register(run_id, name, shipped, report, recipe, lineage)}"
        report = report.model_copy(update=step_outcomes() | {"mlflow_run_id": run_id, "registered_model": version})
        runs.set_tags(run_id, lineage | {tags.VERSION: version})
        runs.log_splits(run_id, {"train": data.train, "holdout": data.holdout, "reporting": reporting})
        runs.log_figures(run_id, report, histories)
        runs.log_report(run_id, report)
        MlflowClient().log_dict(run_id, code.libraries, "libraries.json")
    return report


@step(enable_cache=False)
def promote(
    recipe: Recipe, report: Report, teacher: Bundle, reporting: Split, code: Code
) -> Annotated[Report, "final_report"]:
    heading("Deciding on promotion")
    run_id, (_, name, number) = str(report.mlflow_run_id), str(report.registered_model).split("/")
    promotion = consider(name, int(number), recipe, teacher, reporting)
    report = report.model_copy(update=step_outcomes() | {"promotion": promotion})
    runs.set_tags(run_id, {tags.DECISION: promotion.decision, tags.REASON: promotion.reason})
    runs.log_report(run_id, report)
    return report
