"""Files to and from the artifact store, in bounded memory."""

import shutil
from pathlib import Path

from zenml.artifact_stores import BaseArtifactStore


def upload(store: BaseArtifactStore, path: Path, uri: str) -> None:
    with path.open("rb") as source, store.open(uri, "wb") as target:
        shutil.copyfileobj(source, target)


def download(store: BaseArtifactStore, uri: str, path: Path) -> Path:
    with store.open(uri, "rb") as source, path.open("wb") as target:
        shutil.copyfileobj(source, target)
    return path
