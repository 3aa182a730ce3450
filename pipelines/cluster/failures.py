"""Record a failed run in ZenML and MLflow, from whichever side notices it first."""

from uuid import UUID

from zenml.client import Client

from slimgate.core.base.errors import Fault, InputError, Withheld
from slimgate.core.config.recipe import Recipe
from slimgate.steps.alerts import alert_of_failed_run
from slimgate.steps.context import fail_run, run_identity
from slimgate.steps.faults import cause_of


def failure_of(run_id: UUID, otherwise: str) -> Exception:
    """The error of the step that ended the run, if it lived to tell."""
    for step in Client().get_pipeline_run(run_id).steps.values():
        if not step.status.is_successful and (error := step.exception_info):
            for kind in (InputError, Withheld):
                if (error.source or "").endswith(f".{kind.__name__}"):
                    return kind(error.message)
            return Fault(f"{step.name} failed: {error.message or error.source}")
    return Fault(f"The run failed. {otherwise}")


def record_failure(run_id: UUID, error: BaseException) -> None:
    """Tells someone first, as the cause may be that MLflow is down."""
    alert_of_failed_run(Client().get_pipeline_run(run_id), error)
    _record_end(run_id, cause_of(error), "FAILED")


def record_stop(run_id: UUID, cause: str) -> None:
    """Records a run that a person has ended, who needs no alert."""
    _record_end(run_id, cause, "KILLED")


def _record_end(run_id: UUID, cause: str, status: str) -> None:
    # Imported here so that a pod whose run goes well does not wait for MLflow.
    from mlflow import MlflowClient

    from slimgate.steps.tracking import tags
    from slimgate.steps.tracking.runs import keyed_run

    fail_run(run_id, cause)
    run = Client().get_pipeline_run(run_id)
    assert run.snapshot
    steps = Client().get_snapshot(run.snapshot.id).step_configurations
    recipe = Recipe.model_validate(steps["fingerprint"].config.parameters["recipe"])
    client, tracked = MlflowClient(), keyed_run(recipe, *run_identity(run))
    if tags.ERROR not in client.get_run(tracked).data.tags:
        client.set_tag(tracked, tags.ERROR, cause)
        client.set_terminated(tracked, status)
