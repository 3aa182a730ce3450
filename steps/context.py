"""What a step learns from the ZenML run around it."""

from pathlib import Path
from typing import Any

from zenml import get_step_context
from zenml.client import Client
from zenml.enums import ExecutionStatus
from zenml.models import StepRunResponse
from zenml.utils.io_utils import is_remote
from zenml.utils.time_utils import utc_now

from slimgate.core.progress import log

CHECKPOINTS = "checkpoints"


def checkpoint_path() -> Path | None:
    """Named by the step's cache key, so that only the very same work resumes from it."""
    path = _checkpoint_of(get_step_context().step_run)
    if path is None:
        log.warning("Checkpoints need a local artifact store; this step will not resume if it is stopped.")
    return path


def remove_checkpoints() -> None:
    """Of the steps whose results are stored. A step that removed its own could die before that."""
    for run in _steps_so_far():
        if run.status.is_successful and (path := _checkpoint_of(run)):
            path.unlink(missing_ok=True)


def step_outcomes() -> dict[str, Any]:
    """The report's fields for whether each step so far ran or was cached, and the seconds that it took."""
    outcomes, seconds = {}, {}
    for run in _steps_so_far():
        outcomes[run.name] = "cached" if run.status == ExecutionStatus.CACHED else "ran"
        start = run.start_time or run.created
        seconds[run.name] = round(((run.end_time or utc_now(tz_aware=start)) - start).total_seconds(), 1)
    return {"steps": outcomes, "step_seconds": seconds}


def _steps_so_far() -> list[StepRunResponse]:
    run_id = get_step_context().pipeline_run.id
    return Client().list_run_steps(pipeline_run_id=run_id, sort_by="asc:created", size=1000).items


def _checkpoint_of(run: StepRunResponse) -> Path | None:
    store = Client().active_stack.artifact_store.path
    return None if is_remote(store) else Path(store, CHECKPOINTS, f"{run.cache_key}.safetensors")
