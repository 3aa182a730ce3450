"""One MLflow run for each pipeline run. Everything comes from artifacts, so a cached run is complete too."""

import json
import tempfile
import time
from pathlib import Path
from typing import Annotated

import mlflow
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric
from zenml import get_step_context, step

from slimgate.core.data.dataset import Split, TrainingData
from slimgate.core.export.bundle import Bundle
from slimgate.core.hashing import hash_parts
from slimgate.core.history import History
from slimgate.core.latency.benchmark import Benchmark
from slimgate.core.latency.profile import Profile
from slimgate.core.models.source import TeacherSource
from slimgate.core.output import REPORT
from slimgate.core.progress import heading
from slimgate.core.recipe import Recipe
from slimgate.core.report import Report, build_report
from slimgate.core.scores import Evaluation
from slimgate.core.settings import flatten
from slimgate.steps.compression import Code
from slimgate.steps.context import step_outcomes
from slimgate.steps.registry import log_model, model_name, register

_DIGEST_LENGTH = 32  # MLflow stores at most 36 characters.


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
) -> Annotated[Report, "report"]:
    heading("Publishing to MLflow")
    report = build_report(recipe.target, shipped, profile, timing, evaluation)
    result_digest = hash_parts([shipped.digest, report.model_dump_json()])
    lineage = {
        "slimgate.teacher": recipe.model.id,
        "slimgate.teacher_sha256": source.weights_sha256 or "random weights",
        "slimgate.data_sha256": hash_parts([data.train.digest, data.holdout.digest, reporting.digest]),
        "slimgate.code_sha256": code.sha256,
        "slimgate.hardware": str(timing.hardware),
        "slimgate.zenml_run": str(get_step_context().pipeline_run.id),
        "slimgate.precision": report.precision,
        "slimgate.verdict": "met" if report.target_met else "missed: " + "; ".join(report.missed),
    }
    histories = {
        "train_teacher": teacher_history,
        "search": search_history,
        "pruned": pruning_history.model_copy(
            update={"summary": pruning_history.summary | {"speedup": pruned_timing.speedup}}
        ),
        "finetune": finetune_history,
    }

    mlflow.set_experiment(recipe.tracking.experiment)
    with mlflow.start_run(run_name=_run_name(recipe, report), tags=lineage) as run:
        client, run_id = mlflow.MlflowClient(), run.info.run_id
        mlflow.log_params(flatten(recipe.model_dump()))
        splits = {"train": data.train, "holdout": data.holdout, "reporting": reporting}
        client.log_inputs(run_id, [_dataset(role, split) for role, split in splits.items()])
        version = register(log_model(shipped, timing.workload), model_name(recipe), result_digest, lineage)
        steps, seconds = step_outcomes()
        report = report.model_copy(
            update={"steps": steps, "step_seconds": seconds, "mlflow_run_id": run_id, "registered_model": version}
        )
        client.log_batch(run_id, metrics=_metrics(report, histories))
        mlflow.log_dict(recipe.model_dump(mode="json"), "recipe.yaml")
        mlflow.log_dict(code.libraries, "libraries.json")
        mlflow.log_dict(report.model_dump(mode="json"), REPORT)
        with tempfile.TemporaryDirectory() as folder:
            shipped.save(Path(folder))
            mlflow.log_artifacts(folder, "bundle")
    return report


def _run_name(recipe: Recipe, report: Report) -> str:
    target = recipe.target
    limits = [(target.speedup, "{:g}x"), (target.latency_ms, "{:g}ms"), (target.max_drop, "drop{:g}")]
    asked = [form.format(value) for value, form in limits if value is not None]
    return " ".join([Path(recipe.model.id).name, *asked, report.precision])


def _dataset(role: str, split: Split) -> DatasetInput:
    dataset = Dataset(
        name=f"{Path(split.root).name}/{role}",
        digest=split.digest[:_DIGEST_LENGTH],
        source_type="local",
        source=json.dumps({"uri": split.root}),
        profile=json.dumps({"num_rows": len(split.samples)}),
    )
    return DatasetInput(dataset, [InputTag("mlflow.data.context", role)])


def _metrics(report: Report, histories: dict[str, History]) -> list[Metric]:
    figures = {
        "speedup": report.speedup,
        "speedup_low": report.speedup_interval[0],
        "speedup_high": report.speedup_interval[1],
        "precision_speedup": report.precision_speedup,
        "target_met": report.target_met,
        "agreement": report.agreement,
        "kl": report.kl,
        **flatten({role: getattr(report, role).model_dump(exclude={"per_class"}) for role in ("teacher", "student")}),
        **{f"seconds/{name}": value for name, value in report.step_seconds.items()},
    }
    points = [(name, 0, value) for name, value in figures.items() if value is not None]
    for stage, history in histories.items():
        points += [(f"{stage}/final_{name}", 0, value) for name, value in history.summary.items()]
        points += [(f"{stage}/{name}", *point) for name, curve in history.curves.items() for point in curve]
    now = int(1000 * time.time())
    return [Metric(name, float(value), now, step) for name, step, value in points]
