"""The folder that holds ZenML's and MLflow's databases and files."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from slimgate.core.errors import InputError
from slimgate.pipelines.startup import hasten_zenml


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

    def activate(self) -> None:
        """Point ZenML and MLflow here. This must come before either is imported."""
        try:
            (self.root / "zenml" / "repository" / ".zen").mkdir(parents=True, exist_ok=True)
            self._check_not_moved()
        except OSError as error:
            raise InputError(f"Cannot use {self.root} as the workspace: {error.strerror}.") from error
        # The user's own ZenML server or stack has no say in an embedded run.
        for name in [name for name in os.environ if name.startswith(("ZENML_STORE_", "ZENML_ACTIVE_", "ZENML_LOCAL_"))]:
            del os.environ[name]
        if os.environ.get("MLFLOW_TRACKING_URI", self.mlflow_uri) != self.mlflow_uri:
            logging.getLogger("slimgate").warning("MLFLOW_TRACKING_URI is not used: runs are kept in %s.", self.root)
        os.environ.update(
            ZENML_CONFIG_PATH=str(self.root / "zenml"),
            # Otherwise ZenML looks for a .zen folder above the current one, and rewrites it.
            ZENML_REPOSITORY_PATH=str(self.root / "zenml" / "repository"),
            ZENML_ANALYTICS_OPT_IN="false",
            MLFLOW_DISABLE_TELEMETRY="true",
            MLFLOW_TRACKING_URI=self.mlflow_uri,
            MLFLOW_REGISTRY_URI=self.mlflow_uri,
        )

    def open_stores(self, experiment: str) -> None:
        import mlflow
        from zenml.client import Client
        from zenml.utils import source_utils

        # With no code under the source root, steps are recorded by their installed names.
        source_utils.set_custom_source_root(str(self.root / "zenml" / "repository"))
        hasten_zenml()

        # Both libraries crash when two processes create their databases at once.
        with FileLock(self.root / "setup.lock"):
            _ = Client().active_stack
            client = mlflow.MlflowClient()
            found = client.get_experiment_by_name(experiment)
            if found is None:
                # The default would put artifacts in the current folder.
                client.create_experiment(experiment, artifact_location=self.mlflow_artifacts.as_uri())
            elif found.lifecycle_stage != "active":
                raise InputError(f"The MLflow experiment {experiment} is deleted; set tracking.experiment.")

    def _check_not_moved(self) -> None:
        """Both databases hold absolute paths, and ZenML would quietly start afresh at the old place."""
        marker = self.root / "location"
        origin = marker.read_text(encoding="utf-8") if marker.exists() else ""
        if not origin:
            marker.write_text(str(self.root), encoding="utf-8")
        elif origin != str(self.root):
            raise InputError(f"The workspace {self.root} was made at {origin}. Move it back, or start a new one.")
