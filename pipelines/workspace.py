"""The folder that holds ZenML's and MLflow's databases and files."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from filelock import FileLock

from slimgate.core.errors import InputError
from slimgate.pipelines.startup import hasten_zenml

_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")
# MLflow's own defaults wait four minutes for a server that is down. These wait half a minute.
_PATIENCE = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "5", "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1"}


@dataclass(frozen=True)
class Workspace:
    root: Path

    @classmethod
    def at(cls, folder: str | Path) -> "Workspace":
        return cls(Path(folder).expanduser().resolve())

    @property
    def mlflow_database(self) -> Path:
        return self.root / "mlflow.db"

    @property
    def mlflow_uri(self) -> str:
        return f"sqlite:///{self.mlflow_database}"

    @property
    def mlflow_artifacts(self) -> Path:
        return self.root / "mlflow"

    @property
    def holds_mlflow(self) -> bool:
        """False if MLFLOW_TRACKING_URI points elsewhere."""
        uri = os.environ.get("MLFLOW_TRACKING_URI") or self.mlflow_uri
        return (
            uri.startswith("sqlite:///")
            and Path(uri.removeprefix("sqlite:///")).resolve() == self.mlflow_database.resolve()
        )

    @property
    def exists(self) -> bool:
        return (self.root / "location").exists()

    @property
    def has_runs(self) -> bool:
        return self.mlflow_database.exists() and not (self.root / "mlflow.unfinished").exists()

    def activate(self) -> None:
        """Point ZenML and MLflow here. This must come before either is imported."""
        try:
            self._check_not_moved()
            self._repository.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot use {self.root} as the workspace: {error.strerror}.") from error
        # The user's own ZenML server or stack has no say in an embedded run.
        for name in [name for name in os.environ if name.startswith(("ZENML_STORE_", "ZENML_ACTIVE_", "ZENML_LOCAL_"))]:
            del os.environ[name]
        os.environ.update(
            ZENML_CONFIG_PATH=str(self.root / "zenml"),
            # Otherwise ZenML looks for a .zen folder above the current one, and rewrites it.
            ZENML_REPOSITORY_PATH=str(self._repository),
            ZENML_ANALYTICS_OPT_IN="false",
        )
        self._point_mlflow()

    def activate_for_reading(self) -> None:
        """For commands that need runs to exist already. With an MLflow server, they need no workspace."""
        if self.holds_mlflow and not self.has_runs:
            raise InputError(f"{self.root} holds no runs. Start one with `slimgate run`, or give --workspace.")
        if self.exists:
            self.activate()
        self._point_mlflow()

    def lock(self) -> FileLock:
        return FileLock(self.root / "setup.lock", is_singleton=True)

    def open_experiment(self, name: str) -> str:
        from slimgate.steps.tracking.runs import open_experiment

        if urlsplit(os.environ["MLFLOW_TRACKING_URI"]).scheme.partition("+")[0] not in _DATABASES:
            return open_experiment(name)
        journals = [self.root / f"mlflow.db-{suffix}" for suffix in ("journal", "wal", "shm")]
        with self._setting_up("mlflow", self.mlflow_database, *journals) if self.holds_mlflow else self.lock():
            # With no server to choose a place, MLflow would put artifacts in the current folder.
            return open_experiment(name, self.mlflow_artifacts.as_uri())

    def open_zenml(self) -> None:
        home = self.root / "zenml"
        with self._setting_up("zenml", home / "local_stores", home / "config.yaml", self._repository / ".zen"):
            # ZenML rewrites these in place, so a kill can leave them empty. It makes them again.
            for path in (home / "config.yaml", self._repository / ".zen" / "config.yaml"):
                if path.exists() and not path.stat().st_size:
                    path.unlink()
            (self._repository / ".zen").mkdir(exist_ok=True)

            from zenml.client import Client
            from zenml.utils import source_utils

            # With no code under the source root, steps are recorded by their installed names.
            source_utils.set_custom_source_root(str(self._repository))
            hasten_zenml()
            _ = Client().active_stack

    @property
    def _repository(self) -> Path:
        return self.root / "zenml" / "repository"

    def _point_mlflow(self) -> None:
        if self.holds_mlflow:
            os.environ.update(MLFLOW_TRACKING_URI=self.mlflow_uri, MLFLOW_REGISTRY_URI=self.mlflow_uri)
        os.environ.update({name: value for name, value in _PATIENCE.items() if name not in os.environ})
        os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT="true")

    @contextmanager
    def _setting_up(self, library: str, store: Path, *companions: Path) -> Iterator[None]:
        """Neither library survives two processes that create its database at once, or a kill halfway through."""
        unfinished = self.root / f"{library}.unfinished"
        with self.lock():
            if unfinished.exists():
                for path in (store, *companions):
                    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
            if not store.exists():
                unfinished.touch()
            yield
            unfinished.unlink(missing_ok=True)

    def _check_not_moved(self) -> None:
        """Both databases hold absolute paths, and ZenML would quietly start afresh at the old place."""
        self.root.mkdir(parents=True, exist_ok=True)
        marker = self.root / "location"
        origin = marker.read_text(encoding="utf-8") if marker.exists() else ""
        if not origin:
            marker.write_text(str(self.root), encoding="utf-8")
        elif origin != str(self.root):
            raise InputError(
                f"The workspace {self.root} was made at {origin}, and its databases hold that path. "
                "Move it back, or start a new one."
            )
