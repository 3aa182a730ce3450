"""The folder that holds ZenML's and MLflow's databases and files."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from filelock import FileLock

from slimgate.core.base.errors import InputError
from slimgate.pipelines.libraries import configure_mlflow, forget_own_zenml, house_zenml, import_zenml
from slimgate.pipelines.sqlite_locks import release_locks_on_interrupt

_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")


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
            house_zenml(self.root / "zenml")
        except OSError as error:
            raise InputError(f"Cannot use {self.root} as the workspace: {error.strerror}.") from error
        forget_own_zenml()
        self._point_mlflow()

    def activate_for_reading(self) -> None:
        """Opens the workspace for commands that need runs to exist already.

        With an MLflow server, they need no workspace.
        """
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
        repository = home / "repository" / ".zen"
        with self._setting_up("zenml", home / "local_stores", home / "config.yaml", repository):
            # ZenML rewrites these in place, so a kill can leave them empty. It makes them again.
            for path in (home / "config.yaml", repository / "config.yaml"):
                if path.exists() and not path.stat().st_size:
                    path.unlink()
            import_zenml()
            from zenml.client import Client

            _ = Client().active_stack

    def _point_mlflow(self) -> None:
        if self.holds_mlflow:
            os.environ.update(MLFLOW_TRACKING_URI=self.mlflow_uri, MLFLOW_REGISTRY_URI=self.mlflow_uri)
        configure_mlflow()
        release_locks_on_interrupt()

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
