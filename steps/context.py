"""What a step learns from the ZenML run around it."""

from pathlib import Path
from typing import Literal

from zenml import get_step_context
from zenml.client import Client
from zenml.enums import ExecutionStatus
from zenml.utils.io_utils import is_remote
from zenml.utils.time_utils import utc_now

from slimgate.core.progress import log


def checkpoint_path() -> Path | None:
    """Named by the step's cache key, so that only the very same work resumes from it."""
    store = Client().active_stack.artifact_store.path
    if is_remote(store):
        log.warning("Checkpoints need a local artifact store; this step will not resume if it is stopped.")
        return None
    return Path(store, "checkpoints", f"{get_step_context().step_run.cache_key}.safetensors")


def step_outcomes() -> tuple[dict[str, Literal["ran", "cached"]], dict[str, float]]:
    """Whether each step so far ran or was cached, and the seconds that it took."""
    runs = Client().list_run_steps(pipeline_run_id=get_step_context().pipeline_run.id, sort_by="asc:created", size=1000)
    outcomes: dict[str, Literal["ran", "cached"]] = {}
    seconds = {}
    for run in runs.items:
        outcomes[run.name] = "cached" if run.status == ExecutionStatus.CACHED else "ran"
        start = run.start_time or run.created
        seconds[run.name] = round(((run.end_time or utc_now(tz_aware=start)) - start).total_seconds(), 1)
    return outcomes, seconds
