"""What a step learns from the ZenML run around it."""

from typing import Any

from zenml import get_step_context
from zenml.client import Client
from zenml.enums import ExecutionStatus
from zenml.models import PipelineRunResponse, StepRunResponse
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
