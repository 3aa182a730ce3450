"""Run the pipeline in an active workspace, and fetch its result."""

from pathlib import Path

from mlflow.system_metrics.system_metrics_monitor import SystemMetricsMonitor

from slimgate.core.base.hardware import check_gpus
from slimgate.core.base.threads import following_free_cores
from slimgate.core.config.recipe import Recipe
from slimgate.core.reports.output import write_output
from slimgate.core.reports.report import Report
from slimgate.pipelines.libraries import RUN_OPTIONS, importing
from slimgate.pipelines.liveness import live_run
from slimgate.pipelines.workspace import Workspace
from slimgate.steps.tracking.listing import find_version
from slimgate.steps.tracking.runs import log_recipe, run_name
from slimgate.steps.tracking.versions import downloaded


@following_free_cores()
def run_pipeline(
    recipe: Recipe, workspace: Workspace, out: Path, parent_run_id: str | None = None, remark: str = ""
) -> Report:
    """`remark` is added to the name of the MLflow run."""
    check_gpus(recipe.device, recipe.most_gpus)
    with importing():
        workspace.open_zenml()
        # These import ZenML, so only now.
        from slimgate.pipelines.compression import compression_pipeline
        from slimgate.pipelines.zenml_patches import check_cache_hits

    check_cache_hits()
    name = run_name(recipe, remark)
    family = {"mlflow.parentRunId": parent_run_id} if parent_run_id else {}
    with live_run(workspace, recipe.tracking.experiment, name, family) as live:
        log_recipe(live.mlflow_id, recipe)
        monitor = SystemMetricsMonitor(live.mlflow_id)
        monitor.start()
        try:
            run = compression_pipeline.with_options(run_name=live.key, **RUN_OPTIONS)(recipe, live.mlflow_id)
        finally:
            monitor.finish()
        assert run is not None
        steps = run.steps
        report: Report = steps["promote"].output.load()
        if report.start and report.start.route == "kept":
            with downloaded(find_version(str(report.registered_model))) as champion:
                write_output(out, champion, report)
            return report
        replacement = steps["pick_best"].output.load().bundle if "pick_best" in steps else None
        write_output(out, replacement or steps["export_onnx"].outputs["shipped_student"][0].load(), report)
    return report
