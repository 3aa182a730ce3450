"""Keep the status of runs true, however they end.

A process holds a lock on its run's note in the workspace. A note whose lock is free belongs to a run that died.
"""

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout
from mlflow import MlflowClient

from slimgate.core.base.progress import log
from slimgate.pipelines.saved_view import add_view
from slimgate.pipelines.workspace import Workspace
from slimgate.steps.alerts import alerting_if_failed, post
from slimgate.steps.faults import cause_of, tracking_address
from slimgate.steps.tracking import tags

_DIED = "The process ended without a word: it was killed, or its machine stopped."


@dataclass(frozen=True)
class LiveRun:
    key: str  # The name of the ZenML run.
    mlflow_id: str


@contextmanager
def live_run(workspace: Workspace, experiment: str, name: str, more_tags: dict[str, str]) -> Iterator[LiveRun]:
    from slimgate.steps.tracking.runs import start_run

    experiment_id = workspace.open_experiment(experiment)
    add_view(experiment_id)
    close_dead_runs(workspace)
    key = f"slimgate-{datetime.now(UTC):%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:6]}"
    note = workspace.root / "running" / f"{key}.json"
    note.parent.mkdir(exist_ok=True)
    with _lock(note):
        write = partial(_write, note, address=tracking_address(), experiment=experiment_id)
        with workspace.lock():
            write(status="KILLED", error=_DIED)
        try:
            with alerting_if_failed(f"The run {key} ({name})"):
                run = LiveRun(key, start_run(experiment_id, name, more_tags | {tags.RUN_KEY: key}))
                yield run
                MlflowClient().set_terminated(run.mlflow_id)
        except BaseException as error:
            # The cause matters more than a failure to record it. The note then stays, for the next command.
            with suppress(Exception):
                write(status="KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED", error=cause_of(error))
                _close(workspace, note)
            raise
        _remove(note)


def close_dead_runs(workspace: Workspace) -> None:
    for note in _notes(workspace):
        with suppress(Timeout, FileNotFoundError), _lock(note).acquire(blocking=False):
            if _close(workspace, note):
                log.warning("The run %s did not finish, and is now marked so.", note.stem)


def living_runs(workspace: Workspace) -> list[str]:
    def is_held(note: Path) -> bool:
        with suppress(Timeout), _lock(note).acquire(blocking=False):
            return False
        return True

    return [note.stem for note in _notes(workspace) if is_held(note)]


def _close(workspace: Workspace, note: Path) -> bool:
    """False if the run is on another MLflow server than the present one."""
    facts, client = json.loads(note.read_text()), MlflowClient()
    _fail_in_zenml(workspace, note.stem, facts["error"])
    if facts["address"] != tracking_address():
        return False
    for run in client.search_runs([facts["experiment"]], f"tags.`{tags.RUN_KEY}` = '{note.stem}'"):
        if run.info.status == "RUNNING":
            client.set_tag(run.info.run_id, tags.ERROR, facts["error"])
            client.set_terminated(run.info.run_id, facts["status"])
    if facts["error"] == _DIED:  # A run that ended in any other way has told of that itself.
        post(f"The run {note.stem} failed. {_DIED}")
    _remove(note)
    return True


def _fail_in_zenml(workspace: Workspace, key: str, cause: str) -> None:
    workspace.open_zenml()
    from zenml.client import Client

    from slimgate.steps.context import fail_run

    for run in Client().list_pipeline_runs(name=key).items:
        fail_run(run.id, cause)


def _notes(workspace: Workspace) -> list[Path]:
    return sorted(workspace.root.glob("running/*.json"))


def _lock(note: Path) -> FileLock:
    return FileLock(note.with_suffix(".lock"))


def _write(note: Path, **facts: str) -> None:
    unfinished = note.with_suffix(".partial")
    unfinished.write_text(json.dumps(facts))
    unfinished.replace(note)


def _remove(note: Path) -> None:
    note.unlink()
    note.with_suffix(".lock").unlink(missing_ok=True)
