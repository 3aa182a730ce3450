"""Run the pipeline in a workspace, and fetch its result."""

import uuid
from pathlib import Path

from slimgate.core.output import check_output, write_output
from slimgate.core.recipe import Recipe
from slimgate.core.report import Report
from slimgate.pipelines.startup import importing
from slimgate.pipelines.workspace import Workspace


def run_pipeline(recipe: Recipe, workspace: Workspace, out: Path) -> Report:
    check_output(out)
    workspace.activate()
    with importing():
        workspace.open_stores(recipe.tracking.experiment)
        from slimgate.pipelines.compression import compression_pipeline  # Imports ZenML, so only now.

    run = compression_pipeline.with_options(
        run_name=f"slimgate-{{date}}-{{time}}-{uuid.uuid4().hex[:6]}",
        # Capturing the terminal would break the progress bars, and the figures travel as artifacts.
        enable_step_logs=False,
        enable_pipeline_logs=False,
        enable_artifact_metadata=False,
        enable_artifact_visualization=False,
    )(recipe)
    assert run is not None
    published = run.steps["publish"]
    report: Report = published.output.load()
    write_output(out, published.regular_inputs["shipped"][0].load(), report)
    return report
