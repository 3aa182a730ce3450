"""The pipeline, with each step placed as a profile says."""

from typing import Any

from zenml.config import DockerSettings
from zenml.config.schedule import Schedule
from zenml.pipelines.pipeline_definition import Pipeline

from slimgate.core.config.recipe import Recipe
from slimgate.pipelines.cluster.deployment import Deployment
from slimgate.pipelines.cluster.on_kubernetes import STEP_FAILURE_POLICY
from slimgate.pipelines.cluster.orchestrator import Orchestrator
from slimgate.pipelines.cluster.placement import GPUS_VARIABLE, Place, place, pod_settings
from slimgate.pipelines.compression import compression_pipeline
from slimgate.pipelines.libraries import RUN_OPTIONS
from slimgate.pipelines.saved_view import add_view
from slimgate.steps.tracking.runs import open_experiment


def placed_pipeline(
    recipe: Recipe, deployment: Deployment, orchestrator: Orchestrator, schedule: Schedule | None = None
) -> Pipeline:
    """Call the result with the recipe."""
    add_view(open_experiment(recipe.tracking.experiment))  # This also shows that MLflow answers, before any pod starts.
    outline = compression_pipeline.copy()
    outline.prepare(recipe)
    image = DockerSettings(
        parent_image=deployment.image,
        skip_build=True,
        allow_download_from_artifact_store=False,
        allow_download_from_code_repository=False,
    )
    name = schedule.name if schedule else None
    return compression_pipeline.with_options(
        run_name=f"{name or 'slimgate'}-{{date}}-{{time}}",
        schedule=schedule,
        settings={"docker": image, "orchestrator": orchestrator.pipeline_settings(deployment, name)},
        step_configurations={step: _step(deployment, place(step, recipe, deployment)) for step in outline.invocations},
        # A step that waits for a GPU after an eviction has no pulse, and is not dead.
        enable_heartbeat=False,
        **RUN_OPTIONS,
    )


def _step(deployment: Deployment, place: Place) -> dict[str, Any]:
    settings: dict[str, Any] = {"pod_settings": pod_settings(deployment, place)}
    if not deployment.kubeflow:
        settings["pod_failure_policy"] = STEP_FAILURE_POLICY
    return {
        "settings": {"orchestrator": settings},
        "retry": {"max_retries": deployment.retries},
        # This is in the cache key, so what a CPU has trained does not stand in for the work of a GPU.
        "environment": {GPUS_VARIABLE: str(place.gpus)},
    }
