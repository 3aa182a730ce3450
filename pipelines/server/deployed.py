"""The model that answers, and its change when an alias moves."""

import os
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from slimgate.core.base.cpu_quota import tightest_quota
from slimgate.core.base.errors import InputError, first_line
from slimgate.core.base.progress import log
from slimgate.core.run.prediction import ALLOW_CPU, open_model
from slimgate.core.serving.graphs import MAIN
from slimgate.core.serving.opening import open_served
from slimgate.core.serving.sequences import Writer
from slimgate.core.serving.served import Served
from slimgate.pipelines.server.metrics import Metrics, TimedSession


@dataclass(frozen=True)
class Version:
    name: str  # This is a URI such as models:/reviews/3, or the name of a folder.
    task: str
    session: TimedSession
    input_types: dict[str, np.dtype]
    served: Served | None  # This is None for a model that takes only tensors.
    loaded_at: int


class Deployed:
    """A request takes `current` once and keeps it, so a change lets those under way finish on the old version."""

    current: Version

    def __init__(self, reference: str) -> None:
        """`reference` is a bundle's folder, or a URI of the registry that MLflow is set to."""
        self.metrics, self._reference = Metrics(), reference
        self._broken: str | None = None
        if reference.startswith("models:/"):
            self._load_version(self._wanted())
        else:
            self._load(Path(reference), Path(reference).resolve().name)

    @property
    def follows_alias(self) -> bool:
        return self._reference.startswith("models:/") and "@" in self._reference

    def follow(self, seconds: float, ended: threading.Event) -> None:
        while not ended.wait(seconds):
            self.change_if_moved()

    def change_if_moved(self) -> None:
        """Whatever goes wrong, the old version keeps answering."""
        try:
            wanted = self._wanted()
            if wanted not in (self.current.name, self._broken):
                self._load_version(wanted)
        except Exception as error:  # MLflow, its stores and the runtimes have no common base.
            self.metrics.failed_changes.inc()
            log.warning("%s still answers, as %s failed: %s", self.current.name, self._reference, first_line(error))

    def _wanted(self) -> str:
        from slimgate.steps.tracking.listing import find_version

        version = find_version(self._reference)
        return f"models:/{version.name}/{version.version}"

    def _load_version(self, uri: str) -> None:
        from mlflow.artifacts import download_artifacts

        with tempfile.TemporaryDirectory() as folder:
            files = Path(download_artifacts(uri, dst_path=folder))
            try:
                self._load(files, uri)
            except InputError:
                self._broken = uri  # Unlike a failed download, this would only repeat itself.
                raise
        self._broken = None

    def _load(self, folder: Path, name: str) -> None:
        model = open_model(folder, on_any_hardware=os.environ.get(ALLOW_CPU) == "1")
        workload = model.workload
        at_once = 1 if workload.device == "cuda" else max(1, _count_cores() // workload.threads)
        turns = threading.Semaphore(at_once)
        graphs = {graph: TimedSession(session, self.metrics, name, turns) for graph, session in model.graphs.items()}
        served = open_served(folder, graphs, workload.batch_size)
        if isinstance(served, Writer):
            served.timer = self.metrics.calls.labels(name, "request").time
        self.current = Version(name, model.task, graphs[MAIN], model.input_types, served, int(time.time()))
        self.metrics.promised.clear()
        if model.promised_ms is not None:
            self.metrics.promised.labels(name, workload.percentile).set(model.promised_ms / 1000)
        log.info("%s answers.", name)


def _count_cores() -> int:
    quota = tightest_quota()
    return int(min(psutil.cpu_count() or 1, quota.cores if quota else np.inf))
