"""Hand a run to a cluster: submit it, follow it and fetch its result, or compile it for later."""

import tempfile
import uuid
from pathlib import Path

from mlflow import MlflowClient
from zenml.client import Client
from zenml.models import PipelineRunResponse
from zenml.orchestrators import PipelineSubmissionError
from zenml.orchestrators.utils import get_config_environment_vars

from slimgate.core.base.errors import Fault
from slimgate.core.base.progress import heading, log
from slimgate.core.config.recipe import Recipe
from slimgate.core.reports.output import REPORT, read_report, write_output
from slimgate.core.reports.report import Report
from slimgate.pipelines.cluster.configuration import placed_pipeline
from slimgate.pipelines.cluster.deployment import Deployment
from slimgate.pipelines.cluster.failures import failure_of, record_failure, record_stop
from slimgate.pipelines.cluster.orchestrator import Orchestrator
from slimgate.pipelines.cluster.stack import activate_stack
from slimgate.steps.tracking.listing import find_version
from slimgate.steps.tracking.runs import find_keyed
from slimgate.steps.tracking.versions import downloaded


def run_on(deployment: Deployment, recipe: Recipe, out: Path) -> Report:
    _, orchestrator = activate_stack(deployment)
    try:
        run = placed_pipeline(recipe, deployment, orchestrator)(recipe)
    except PipelineSubmissionError as error:
        raise Fault(str(error)) from error
    assert run is not None
    heading(f"Submitted {run.name} to {deployment.namespace}")
    _follow(orchestrator, run)

    # Going by way of MLflow, this machine needs no access to the bucket.
    tracked = find_keyed(recipe, run.name)
    if tracked is None:
        raise Fault(f"MLflow at {deployment.mlflow.outside} lacks this run. Is mlflow.inside the same server?")
    with tempfile.TemporaryDirectory() as folder:
        MlflowClient().download_artifacts(tracked, REPORT, folder)
        report = read_report(Path(folder))
    with downloaded(find_version(str(report.registered_model))) as bundle:
        write_output(out, bundle, report)
    return report


def compile_for(deployment: Deployment, recipe: Recipe) -> bytes:
    """The file refers to a snapshot on the ZenML server, which holds the recipe."""
    _, orchestrator = activate_stack(deployment)
    from slimgate.pipelines.cluster.on_kubeflow import OnKubeflow  # Its extra has been checked by now.

    assert isinstance(orchestrator, OnKubeflow)
    pipeline = placed_pipeline(recipe, deployment, orchestrator)
    pipeline.prepare(recipe)
    snapshot = pipeline.create_snapshot(f"compiled-{uuid.uuid4().hex[:8]}")
    with tempfile.TemporaryDirectory() as folder:
        orchestrator.compile(snapshot, get_config_environment_vars()[0], Path(folder, "pipeline.yaml"))
        return Path(folder, "pipeline.yaml").read_bytes()


def _follow(orchestrator: Orchestrator, run: PipelineRunResponse) -> None:
    try:
        trouble = orchestrator.follow(run)
    except KeyboardInterrupt:
        orchestrator.cancel(run)
        record_stop(run.id, "It was stopped by a signal.")
        raise
    except Exception:
        log.warning("Contact with %s is lost. The run goes on, and its result will be in MLflow.", run.name)
        raise
    if not Client().get_pipeline_run(run.id, hydrate=False).status.is_successful:
        failure = failure_of(run.id, trouble or "Its steps did not finish.")
        record_failure(run.id, failure)
        raise failure
