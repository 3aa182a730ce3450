"""A ZenML orchestrator for Kubeflow Pipelines.

ZenML's own puts neither GPUs nor placement into a pipeline, shows its token in the IR, and takes a failure for success.
"""

import functools
import io
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, ClassVar, cast

import kfp
from kfp_server_api import ApiException
from zenml.client import Client
from zenml.config.base_settings import BaseSettings
from zenml.enums import ExecutionMode
from zenml.integrations.kubernetes.pod_settings import KubernetesPodSettings
from zenml.models import PipelineRunResponse, PipelineSnapshotResponse, ScheduleResponse
from zenml.orchestrators import (
    BaseOrchestratorConfig,
    BaseOrchestratorFlavor,
    ContainerizedOrchestrator,
    SubmissionResult,
)
from zenml.stack import Stack

from slimgate.core.base.errors import Fault
from slimgate.core.base.progress import heading
from slimgate.pipelines.cluster.connection import ask
from slimgate.pipelines.cluster.deployment import Deployment
from slimgate.pipelines.cluster.kubeflow_ir import RUN_VARIABLE, write_ir
from slimgate.pipelines.cluster.orchestrator import POLL_SECONDS, Orchestrator, for_pods

_RUN, _RECURRING_RUN = "kfp_run", "kfp_recurring_run"  # Keys of ZenML's metadata.
_ENDED = ("SUCCEEDED", "FAILED", "CANCELED", "SKIPPED")


class KubeflowSettings(BaseSettings):
    pod_settings: KubernetesPodSettings = KubernetesPodSettings()


class KubeflowConfig(BaseOrchestratorConfig, KubeflowSettings):
    address: str
    namespace: str
    account: str

    is_remote: ClassVar[bool] = True
    is_schedulable: ClassVar[bool] = True
    handles_step_retries: ClassVar[bool] = True
    supports_client_side_caching: ClassVar[bool] = False


class OnKubeflow(ContainerizedOrchestrator, Orchestrator):
    settings_class = KubeflowSettings
    supported_execution_modes = [ExecutionMode.FAIL_FAST]

    @property
    def config(self) -> KubeflowConfig:
        return cast(KubeflowConfig, self._config)

    def get_orchestrator_run_id(self) -> str:
        return os.environ[RUN_VARIABLE]

    def pipeline_settings(self, deployment: Deployment, schedule: str | None) -> dict[str, Any]:
        return {}

    def compile(self, snapshot: PipelineSnapshotResponse, environment: dict[str, str], path: Path) -> None:
        steps = snapshot.step_configurations.items()
        pods = {name: cast(KubeflowSettings, self.get_settings(step)).pod_settings for name, step in steps}
        write_ir(snapshot, pods, for_pods(environment), path)

    def submit_pipeline(
        self,
        snapshot: PipelineSnapshotResponse,
        stack: Stack,
        base_environment: dict[str, str],
        step_environments: dict[str, dict[str, str]],
        placeholder_run: PipelineRunResponse | None = None,
    ) -> SubmissionResult:
        with tempfile.TemporaryDirectory() as folder, self._api() as api:
            path = Path(folder, "pipeline.yaml")
            self.compile(snapshot, base_environment, path)
            experiment = api.create_experiment("slimgate").experiment_id
            if placeholder_run:
                run = api.run_pipeline(experiment, placeholder_run.name, str(path), service_account=self.config.account)
                return SubmissionResult(metadata={_RUN: run.run_id})
            assert snapshot.schedule
            recurring = api.create_recurring_run(
                experiment,
                snapshot.schedule.name,
                cron_expression=f"0 {snapshot.schedule.cron_expression}",  # KFP's begin with the second.
                max_concurrency=1,
                no_catchup=True,
                service_account=self.config.account,
                pipeline_package_path=str(path),
            )
            return SubmissionResult(metadata={_RECURRING_RUN: recurring.recurring_run_id})

    def delete_schedule(self, schedule: ScheduleResponse) -> None:
        if recurring := schedule.run_metadata.get(_RECURRING_RUN):
            with self._api(missing_ok=True) as api:
                api.delete_recurring_run(recurring)

    def follow(self, run: PipelineRunResponse) -> str | None:
        shown = set()
        while True:
            with self._api() as api:
                theirs = api.get_run(run.run_metadata[_RUN])
            for step in Client().list_run_steps(pipeline_run_id=run.id, sort_by="asc:created", size=1000).items:
                if (line := f"{step.name}: {step.status.value}") not in shown:
                    heading(line)
                    shown.add(line)
            if theirs.state in _ENDED:
                cause = f" ({theirs.error.message})" if theirs.error else ""
                return None if theirs.state == "SUCCEEDED" else f"Kubeflow's run ended as {theirs.state}{cause}."
            time.sleep(POLL_SECONDS)

    def cancel(self, run: PipelineRunResponse) -> None:
        if theirs := run.orchestrator_run_id or run.run_metadata.get(_RUN):
            with self._api(missing_ok=True) as api:
                api.terminate_run(theirs)

    @contextmanager
    def _api(self, missing_ok: bool = False) -> Iterator[kfp.Client]:
        try:
            with redirect_stdout(io.StringIO()):  # It prints links.
                yield _open_client(self.config.address, self.config.namespace)
        except ApiException as error:
            if not (missing_ok and error.status == 404):
                raise Fault(f"Kubeflow says: {error.status} {(error.body or error.reason)[:500]}") from error


@functools.cache
def _open_client(address: str, namespace: str) -> kfp.Client:
    health = ask(address, "apis/v2beta1/healthz")
    # A back end with one user has no namespaces, and refuses to be given one.
    single = health.ok and health.text.startswith("{") and not health.json().get("multi_user")
    token = os.environ.get("KUBEFLOW_TOKEN")
    return kfp.Client(address, namespace="kubeflow" if single else namespace, existing_token=token)


class KubeflowFlavor(BaseOrchestratorFlavor):
    name = "slimgate-kubeflow"
    config_class = KubeflowConfig
    implementation_class = OnKubeflow

    @staticmethod
    def configuration(deployment: Deployment) -> dict[str, Any]:
        return {
            "address": deployment.kubeflow,
            "namespace": deployment.namespace,
            "account": deployment.kubeflow_account,
        }
