"""ZenML takes a deleted or damaged artifact for a cache hit. Here each artifact carries the hashes of its files."""

import hashlib
import json
import shutil
from pathlib import Path
from uuid import UUID

from zenml.artifact_stores import BaseArtifactStore
from zenml.client import Client
from zenml.utils.time_utils import utc_now

_CHECKSUMS = "sha256.json"


def upload(store: BaseArtifactStore, path: Path, uri: str) -> None:
    with path.open("rb") as source, store.open(uri, "wb") as target:
        shutil.copyfileobj(source, target)


def download(store: BaseArtifactStore, uri: str, path: Path) -> Path:
    with store.open(uri, "rb") as source, path.open("wb") as target:
        shutil.copyfileobj(source, target)
    return path


def write_checksums(folder: Path) -> None:
    checksums = {}
    for path in folder.iterdir():
        with path.open("rb") as file:
            checksums[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    (folder / _CHECKSUMS).write_text(json.dumps(checksums))


def is_intact(store: BaseArtifactStore, uri: str, copy_to: Path | None = None) -> bool:
    """False if a file is missing or has changed. Copying on the way saves reading a remote store twice."""
    try:
        with store.open(f"{uri}/{_CHECKSUMS}", "rb") as file:
            checksums = dict(json.load(file))
        for name, expected in checksums.items():
            copy = copy_to and download(store, f"{uri}/{name}", copy_to / Path(name).name)
            with copy.open("rb") if copy else store.open(f"{uri}/{name}", "rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != expected:
                    return False
    except (FileNotFoundError, TypeError, ValueError):
        return False
    return bool(checksums)


def retire(step_run_id: UUID) -> None:
    Client().update_step_run(step_run_id, cache_expires_at=utc_now())


def retire_producer(uri: str) -> None:
    for artifact in Client().list_artifact_versions(uri=uri).items:
        if artifact.producer_step_run_id:
            retire(artifact.producer_step_run_id)
