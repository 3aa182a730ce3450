"""What a step learns from the ZenML run around it, and how a run is ended that cannot end itself."""

from typing import Any
from uuid import UUID

from zenml import get_step_context
from zenml.client import Client
from zenml.enums import ExecutionStatus
from zenml.models import PipelineRunResponse, StepRunResponse
from zenml.orchestrators import publish_utils
from zenml.utils.time_utils import utc_now


def step_outcomes() -> dict[str, Any]:
    """The report's fields for whether each step so far ran or was cached, and the seconds that it took."""
    outcomes, seconds = {}, {}
    for run in steps_so_far():
        outcomes[run.name] = "cached" if run.status == ExecutionStatus.CACHED else "ran"
        start = run.start_time or run.created
        seconds[run.name] = round(((run.end_time or utc_now(tz_aware=start)) - start).total_seconds(), 1)
    return {"steps": outcomes, "step_seconds": seconds}


def steps_so_far() -> list[StepRunResponse]:
    run_id = get_step_context().pipeline_run.id
    return Client().list_run_steps(pipeline_run_id=run_id, sort_by="asc:created", size=1000).items


def run_identity(run: PipelineRunResponse) -> tuple[str, str]:
    """The key of its MLflow run, and a remark for that run's name, which tells the ticks of a schedule apart."""
    return run.name, run.name if run.schedule else ""


def fail_run(run_id: UUID, cause: str) -> None:
    if not Client().get_pipeline_run(run_id, hydrate=False).status.is_finished:
        publish_utils.publish_pipeline_run_status_update(run_id, ExecutionStatus.FAILED, cause[:255])
    for step in Client().list_run_steps(pipeline_run_id=run_id, size=1000).items:
        if not step.status.is_finished:
            # ZenML takes the failure of a step with tries left for the start of another.
            ending = ExecutionStatus.STOPPED if step.is_retriable else ExecutionStatus.FAILED
            publish_utils.publish_step_run_status_update(step.id, ending)
