"""Checkpoints lie in the artifact store under the step's cache key, so that only the very same work resumes.

A step that ends at a deadline has a key without its time budget, and keeps its checkpoint. So a longer run goes on.
The importance of a teacher's units is kept in the same way, under a key that holds no target.
"""

import json
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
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

CHECKPOINTS, IMPORTANCE = "checkpoints", "importance"
TIME_BUDGET = "time_budget"
_POLL_SECONDS = 0.5


def checkpoint() -> AbstractContextManager[Path]:
    store, run = Client().active_stack.artifact_store, get_step_context().step_run
    has_deadline = run.config.parameters.get(TIME_BUDGET) is not None
    return _stored_file(store, _uri(store, _key_without_budget(run) if has_deadline else run.cache_key))


def importance_file() -> AbstractContextManager[Path]:
    """This is no step of its own, because only the search can tell whether a shortcut makes it needless."""
    store, inputs = Client().active_stack.artifact_store, _input_hashes(get_step_context().step_run)
    key = hash_parts([json.dumps([inputs[name] for name in ("teacher", "data", "code")])])
    uri = _uri(store, key, IMPORTANCE)
    if not is_remote(uri) and Path(uri).exists():
        Path(uri).touch()  # `gc` goes by this date.
    return _stored_file(store, uri)


@contextmanager
def _stored_file(store: BaseArtifactStore, uri: str) -> Iterator[Path]:
    """A local file. For a remote store, each new version of it is uploaded while the step goes on."""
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
    """Removes the checkpoints of the steps whose results are stored.

    A step that removed its own could die before that.
    """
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


def _input_hashes(run: StepRunResponse) -> dict[str, list[str]]:
    return {name: [x.content_hash or str(x.id) for x in artifacts] for name, artifacts in run.regular_inputs.items()}


def _key_without_budget(run: StepRunResponse) -> str:
    parameters = {name: value for name, value in run.config.parameters.items() if name != TIME_BUDGET}
    return hash_parts([run.name, json.dumps(_input_hashes(run) | parameters, sort_keys=True)])


def _uri(store: BaseArtifactStore, key: str | None, folder: str = CHECKPOINTS) -> str:
    return f"{store.path.rstrip('/')}/{folder}/{key}.safetensors"
