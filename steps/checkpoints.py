"""Checkpoints lie in the artifact store under the step's cache key, so that only the very same work resumes.

A step that ends at a deadline has a key without its time budget, and keeps its checkpoint. So a longer run goes on.
"""

import json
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

from slimgate.core.base.hashing import hash_parts
from slimgate.core.base.progress import log
from slimgate.steps.context import steps_so_far
from slimgate.steps.integrity import download, upload

CHECKPOINTS = "checkpoints"
TIME_BUDGET = "time_budget"
_POLL_SECONDS = 0.5


@contextmanager
def checkpoint() -> Iterator[Path]:
    """A local file. For a remote store, each new version of it is uploaded while training goes on."""
    store = Client().active_stack.artifact_store
    run = get_step_context().step_run
    has_deadline = run.config.parameters.get(TIME_BUDGET) is not None
    uri = _uri(store, _key_without_budget(run) if has_deadline else run.cache_key)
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
        if run.status.is_successful and store.exists(uri := _uri(store, run.cache_key)):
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


def _key_without_budget(run: StepRunResponse) -> str:
    inputs = {name: [x.content_hash or str(x.id) for x in artifacts] for name, artifacts in run.regular_inputs.items()}
    parameters = {name: value for name, value in run.config.parameters.items() if name != TIME_BUDGET}
    return hash_parts([run.name, json.dumps(inputs | parameters, sort_keys=True)])


def _uri(store: BaseArtifactStore, key: str | None) -> str:
    return f"{store.path.rstrip('/')}/{CHECKPOINTS}/{key}.safetensors"
