"""Find and free what a workspace no longer needs. A registered version holds all its own files, which stay."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from uuid import UUID

from mlflow import MlflowClient
from zenml.client import Client
from zenml.utils.pagination_utils import depaginate

from slimgate.pipelines.workspace import Workspace
from slimgate.steps.checkpoints import CHECKPOINTS, IMPORTANCE
from slimgate.steps.integrity import retire
from slimgate.steps.tracking import tags
from slimgate.steps.tracking.queries import every, if_exists


@dataclass(frozen=True)
class Garbage:
    kind: str
    path: Path
    forget: Callable[[], None] | None = None  # Takes it out of the database that refers to it.

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in (self.path, *self.path.rglob("*")) if path.is_file())


def free(garbage: list[Garbage]) -> None:
    """All files go first, since a full disk leaves no room for writing to a database."""
    for item in garbage:
        shutil.rmtree(item.path) if item.path.is_dir() else item.path.unlink()
    for item in garbage:
        if item.forget:
            item.forget()


def find_garbage(workspace: Workspace, days: float) -> list[Garbage]:
    """What no run has used for so many days."""
    cutoff, store = datetime.now(UTC) - timedelta(days=days), Path(Client().active_stack.artifact_store.path)

    def old_files(folder: str) -> list[Path]:
        return [path for path in store.glob(f"{folder}/*") if path.stat().st_mtime < cutoff.timestamp()]

    return [
        *(Garbage("checkpoints", path) for path in old_files(CHECKPOINTS)),
        *(Garbage("results of steps", path) for path in old_files(IMPORTANCE)),
        *_unused_results(store, cutoff),
        *(_unregistered_models(workspace, cutoff) if workspace.holds_mlflow and workspace.has_runs else ()),
    ]


def _unused_results(store: Path, cutoff: datetime) -> Iterator[Garbage]:
    recent = depaginate(Client().list_run_steps, created=f"gte:{cutoff:%Y-%m-%d %H:%M:%S}", hydrate=True)
    used = {run.original_step_run_id or run.id for run in recent if run.created.replace(tzinfo=UTC) >= cutoff}
    # ZenML's layout is step/output/step run.
    for path in sorted(store.glob("*/*/????????-????-????-????-????????????")):
        if UUID(path.name) not in used:
            yield Garbage("results of steps", path, partial(_retire_if_known, UUID(path.name)))


def _retire_if_known(step_run_id: UUID) -> None:
    with suppress(KeyError):
        retire(step_run_id)


def _unregistered_models(workspace: Workspace, cutoff: datetime) -> Iterator[Garbage]:
    """Left by a deleted version, or by a run that died between uploading and registering."""
    client = MlflowClient()
    versions = every(client.search_model_versions)
    needed = "\n".join(f"{x.source} {client.get_model_version_download_uri(x.name, x.version)}" for x in versions)
    for path in sorted(workspace.mlflow_artifacts.glob("models/m-*")):
        model = None if path.name in needed else if_exists(client.get_logged_model, path.name)
        if model and tags.KIND in model.tags and model.creation_timestamp < 1000 * cutoff.timestamp():
            yield Garbage("models with no version", path, partial(client.delete_logged_model, path.name))
