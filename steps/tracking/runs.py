"""One MLflow run for each pipeline run. Everything comes from artifacts, so a cached run is complete too."""

import getpass
import json
import os
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param

from slimgate.core.base.errors import InputError
from slimgate.core.base.journal import Journal
from slimgate.core.base.mirror import S3
from slimgate.core.config.recipe import Recipe
from slimgate.core.config.settings import flatten
from slimgate.core.data.dataset import Split
from slimgate.core.reports.output import save_report
from slimgate.core.reports.report import Report
from slimgate.steps.tracking import tags

_DIGEST_LENGTH = 32  # MLflow stores at most 36 characters.
_DESCRIPTION = "mlflow.note.content"
_PARAMETER_LENGTH = 6000  # recipe.yaml has the whole value.
_NAME_LENGTH = 200  # MLflow takes 250 characters.
_NOT_FIGURES = {"metric", "per_class", "latencies_ms"}
_CLASSIC_VIEWS = {"mlflow.experimentKind": "custom_model_development"}


def open_experiment(name: str, artifact_location: str | None = None) -> str:
    client = MlflowClient()
    found = client.get_experiment_by_name(name)
    if found is None:
        try:
            return client.create_experiment(name, artifact_location, _CLASSIC_VIEWS)
        except Exception:
            if (found := client.get_experiment_by_name(name)) is None:  # Another run may have created it first.
                raise
    if found.lifecycle_stage != "active":
        raise InputError(f"The MLflow experiment {name} is deleted; set tracking.experiment.")
    return str(found.experiment_id)


def start_run(experiment_id: str, name: str, more_tags: dict[str, str]) -> str:
    all_tags = {tags.KIND: "run", "mlflow.user": user_name(), "mlflow.source.name": "slimgate"} | more_tags
    return str(MlflowClient().create_run(experiment_id, tags=all_tags, run_name=name).info.run_id)


@contextmanager
def joined(run_id: str | None, recipe: Recipe, key: str, remark: str) -> Iterator[str]:
    """The given run, or that of this key, which ends with the block."""
    if run_id:
        yield run_id
        return
    run_id, status = keyed_run(recipe, key, remark), "FAILED"
    try:
        yield run_id
        status = "FINISHED"
    finally:
        MlflowClient().set_terminated(run_id, status)


def keyed_run(recipe: Recipe, key: str, remark: str) -> str:
    """Started if there is none. A step that is tried again finds that of its first try."""
    experiment_id = open_experiment(recipe.tracking.experiment)
    run_id = find_keyed(recipe, key) or start_run(experiment_id, run_name(recipe, remark), {tags.RUN_KEY: key})
    log_recipe(run_id, recipe)
    return run_id


def find_keyed(recipe: Recipe, key: str) -> str | None:
    found = MlflowClient().search_runs(
        [open_experiment(recipe.tracking.experiment)], f"tags.`{tags.RUN_KEY}` = {key!r}"
    )
    return str(found[-1].info.run_id) if found else None


def user_name() -> str:
    try:
        return os.environ.get("MLFLOW_TRACKING_USERNAME") or getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"user {os.getuid()}"


def run_name(recipe: Recipe, remark: str = "") -> str:
    """What tells runs apart comes first, because the UI cuts names short."""
    target = recipe.target
    limits = [(target.speedup, "{:g}x"), (target.latency_ms, "{:g}ms"), (target.max_drop, "drop{:g}")]
    asked = [form.format(value) for value, form in limits if value is not None]
    return " ".join(filter(None, [remark, *asked, recipe.precision, Path(recipe.model.id).name]))


def recipe_parameters(recipe: Recipe) -> dict[str, str]:
    return {key: str(value)[:_PARAMETER_LENGTH] for key, value in flatten(recipe.model_dump()).items()}


def log_recipe(run_id: str, recipe: Recipe) -> None:
    client = MlflowClient()
    client.log_batch(run_id, params=[Param(key, value) for key, value in recipe_parameters(recipe).items()])
    client.log_dict(run_id, recipe.model_dump(mode="json"), "recipe.yaml")


def log_splits(run_id: str, splits: dict[str, Split]) -> None:
    def describe(role: str, split: Split) -> DatasetInput:
        dataset = Dataset(
            name=f"{Path(split.root).name}/{role}",
            digest=split.digest[:_DIGEST_LENGTH],
            source_type="s3" if split.root.startswith(S3) else "local",
            source=json.dumps({"uri": split.root}),
            profile=json.dumps({"num_rows": len(split.samples)}),
        )
        return DatasetInput(dataset, [InputTag("mlflow.data.context", role)])

    MlflowClient().log_inputs(run_id, [describe(role, split) for role, split in splits.items()])


def log_figures(run_id: str, report: Report, journals: dict[str, Journal]) -> None:
    models = {role: getattr(report, role) for role in ("teacher", "student")}
    figures = {
        "speedup": report.speedup,
        "speedup_low": report.speedup_interval[0],
        "speedup_high": report.speedup_interval[1],
        "precision_speedup": report.precision_speedup,
        "target_met": report.target_met,
        "agreement": report.agreement,
        "drop": report.drop,
        **dict(zip(("drop_low", "drop_high"), report.drop_interval or (), strict=False)),
        "kl": report.kl,
        "kept_on_unlike_text": report.kept_on_unlike_text,
        **{_name_of_drop(score.where): score.drop for score in report.further},
        **flatten({role: model.model_dump(exclude=_NOT_FIGURES) for role, model in models.items()}),
        **flatten({"throughput": dict(report.throughput.best) if report.throughput and report.throughput.best else {}}),
        **{f"seconds/{name}": value for name, value in report.step_seconds.items()},
    }
    points = [(name, 0, value) for name, value in figures.items() if value is not None]
    for stage, journal in journals.items():
        points += [(f"{stage}/final_{name}", 0, value) for name, value in journal.summary.items()]
        points += [(f"{stage}/{name}", *point) for name, curve in journal.curves.items() for point in curve]
    client, now = MlflowClient(), int(1000 * time.time())
    metrics = [Metric(_metric_name(name), float(value), now, step) for name, step, value in points]
    client.log_batch(
        run_id, metrics, [Param("shipped_precision", report.precision), Param("metric", str(report.metric))]
    )
    client.set_tag(run_id, _DESCRIPTION, describe_run(report))


def describe_run(report: Report) -> str:
    """The metric's name comes first, because the UI's column cuts it short. The run's page reads it as Markdown."""
    rows = report.beside_shortcuts()
    rivals = "; ".join(f"{name}, {quality or agreement} at {speedup}" for name, speedup, quality, agreement, _ in rows)
    text = f"{report.quality} at {report.speedup:.2f}× in {report.precision}."
    if rivals:
        text += f" On held-out data: {rivals}."
    return re.sub(r"[\\<>*_`\[\]]", r"\\\g<0>", text)


def _name_of_drop(where: str) -> str:
    """Users name their reporting sets, and MLflow takes few signs in a metric's name."""
    return "drop_" + re.sub(r"[^\w-]+", "_", where.replace("'", ""))[:_NAME_LENGTH]


def _metric_name(name: str) -> str:
    """MLflow takes neither sign."""
    return name.replace("@", " at ").replace("'", "")


def log_report(run_id: str, report: Report) -> None:
    with tempfile.TemporaryDirectory() as folder:
        save_report(Path(folder), report)
        MlflowClient().log_artifacts(run_id, folder)


def set_tags(run_id: str, values: dict[str, str]) -> None:
    for key, value in values.items():
        MlflowClient().set_tag(run_id, key, value)
