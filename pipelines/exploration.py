"""Measure the frontier in an active workspace, whose cache a later run then finds."""

from pathlib import Path

from mlflow import MlflowClient

from slimgate.core.base.hardware import check_gpus
from slimgate.core.base.threads import following_free_cores
from slimgate.core.config.recipe import Recipe
from slimgate.core.reports.exploration import Exploration
from slimgate.pipelines.frontier_plot import draw_frontier
from slimgate.pipelines.libraries import RUN_OPTIONS, importing
from slimgate.pipelines.liveness import live_run
from slimgate.pipelines.workspace import Workspace
from slimgate.steps.tracking import tags

PLOT = "frontier.png"


@following_free_cores()
def explore(recipe: Recipe, workspace: Workspace) -> Exploration:
    """The plot goes into the workspace and, with the points, into an MLflow run."""
    check_gpus(recipe.device, 1)
    with importing():
        workspace.open_zenml()
        # These import ZenML, so only now.
        from slimgate.pipelines.compression import exploration_pipeline
        from slimgate.pipelines.zenml_patches import check_cache_hits

    check_cache_hits()
    teacher = Path(recipe.model.id).name
    with live_run(workspace, recipe.tracking.experiment, f"explore {teacher}", {tags.KIND: "explore"}) as live:
        run = exploration_pipeline.with_options(run_name=live.key, **RUN_OPTIONS)(recipe)
        assert run is not None
        exploration = Exploration.of(run.steps["explore_cuts"].output.load())
        draw_frontier(exploration, f"{teacher} on {recipe.workload}").savefig(workspace.root / PLOT, dpi=130)
        MlflowClient().log_artifact(live.mlflow_id, str(workspace.root / PLOT))
        MlflowClient().log_dict(live.mlflow_id, exploration.model_dump(mode="json"), "frontier.json")
    return exploration
