"""End a ZenML run that cannot end itself."""

from uuid import UUID

from zenml.client import Client
from zenml.enums import ExecutionStatus
from zenml.orchestrators import publish_utils


def fail_run(run_id: UUID, cause: str) -> None:
    if not Client().get_pipeline_run(run_id, hydrate=False).status.is_finished:
        publish_utils.publish_pipeline_run_status_update(run_id, ExecutionStatus.FAILED, cause[:255])
    for step in Client().list_run_steps(pipeline_run_id=run_id, size=1000).items:
        if not step.status.is_finished:
            # ZenML takes the failure of a step with tries left for the start of another.
            ending = ExecutionStatus.STOPPED if step.is_retriable else ExecutionStatus.FAILED
            publish_utils.publish_step_run_status_update(step.id, ending)
