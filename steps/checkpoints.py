"""Checkpoints lie in the artifact store under the step's cache key, so that only the very same work resumes."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from zenml import get_step_context
from zenml.artifact_stores import BaseArtifactStore
from zenml.client import Client
from zenml.models import StepRunResponse
from zenml.utils.io_utils import is_remote

from slimgate.core.base.progress import log
from slimgate.steps.context import steps_so_far
from slimgate.steps.integrity import download, upload

CHECKPOINTS = "checkpoints"
_POLL_SECONDS = 0.5


@contextmanager
def checkpoint() -> Iterator[Path]:
    """A local file. For a remote store, each new version of it is uploaded while training goes on."""
    store = Client().active_stack.artifact_store
    uri = _uri(store, get_step_context().step_run)
    if not is_remote(uri):
        yield Path(uri)
        return
    with TemporaryDirectory() as folder:
        path, ended = Path(folder, "checkpoint.safetensors"), threading.Event()
        with suppress(FileNotFoundError):
            download(store, uri, path)
        uploader = threading.Thread(target=_keep_uploading, args=(store, path, uri, _stamp(path), ended))
        uploader.start()
        try:
            yield path
        finally:
            ended.set()
            uploader.join()


def remove_checkpoints() -> None:
    """Of the steps whose results are stored. A step that removed its own could die before that."""
    store = Client().active_stack.artifact_store
    for run in steps_so_far():
        if run.status.is_successful and store.exists(uri := _uri(store, run)):
            with suppress(FileNotFoundError):
                store.remove(uri)


def _keep_uploading(store: BaseArtifactStore, path: Path, uri: str, sent: int | None, ended: threading.Event) -> None:
    last = False
    while not last:
        last = ended.wait(_POLL_SECONDS)
        if (stamp := _stamp(path)) != sent:
            sent = stamp
            try:
                upload(store, path, uri)
            except Exception as error:
                log.warning("A checkpoint was not stored, so a restart would resume from an older one: %s", error)


def _stamp(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None


def _uri(store: BaseArtifactStore, run: StepRunResponse) -> str:
    return f"{store.path.rstrip('/')}/{CHECKPOINTS}/{run.cache_key}.safetensors"
