"""A ZenML orchestrator for Kubeflow Pipelines.

ZenML's own puts neither GPUs nor placement into a pipeline, shows its token in the IR, and takes a failure for success.
"""

import functools
import io
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, ClassVar, cast

import kfp
from kfp import compiler, dsl, kubernetes
from kfp_server_api import ApiException
from kubernetes.utils import parse_quantity
from zenml.client import Client
from zenml.config.base_settings import BaseSettings
from zenml.enums import ExecutionMode, ExecutionStatus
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
from slimgate.core.base.secrets import referenced_variables
from slimgate.pipelines.cluster.connection import ask
from slimgate.pipelines.cluster.deployment import CREDENTIALS_SECRET, GPU, ZENML_KEY, ZENML_SECRET, Deployment
from slimgate.pipelines.cluster.orchestrator import POLL_SECONDS, Orchestrator, for_pods
from slimgate.pipelines.cluster.placement import POD_COMMAND, RUN_VARIABLE
from slimgate.steps.alerts import WEBHOOK
from slimgate.steps.cache_volume import IMAGE_GROUP

_RUN, _RECURRING_RUN = "kfp_run", "kfp_recurring_run"  # Keys of ZenML's metadata.
_ENDED = ("SUCCEEDED", "FAILED", "CANCELED", "SKIPPED")
_RETRY_SECONDS = 14 * 24 * 3600
_FIRST_WAIT = "10s"  # It doubles with each try, as a Job's does.
# KFP cannot pass a whole Secret, only keys that it is told of.
_CREDENTIALS = (
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_DEFAULT_REGION", "HF_TOKEN"),
    *("MLFLOW_TRACKING_TOKEN", "MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD"),
)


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
            # Kubeflow cannot tell bad input from an outage, and would try the step again. The loop goes on until the
            # pod has gone, since that may still be recording the failure.
            has_failed = Client().get_pipeline_run(run.id, hydrate=False).status == ExecutionStatus.FAILED
            if has_failed and theirs.state != "CANCELING":
                self.cancel(run)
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


def write_ir(
    snapshot: PipelineSnapshotResponse, pods: dict[str, KubernetesPodSettings], environment: dict[str, str], path: Path
) -> None:
    referenced = referenced_variables([step.config.parameters for step in snapshot.step_configurations.values()])
    credentials = [*_CREDENTIALS, WEBHOOK, *referenced]

    def slimgate() -> None:
        tasks: dict[str, dsl.PipelineTask] = {}
        for name, step in snapshot.step_configurations.items():
            task = tasks[name] = _component(snapshot, name)()
            # ZenML's cache knows the data and the hardware, and KFP's does not.
            task.set_display_name(name).set_caching_options(False)
            task.after(*(tasks[earlier] for earlier in step.spec.upstream_steps))
            if step.config.retry:
                task.set_retry(step.config.retry.max_retries, backoff_duration=_FIRST_WAIT, backoff_factor=2)
            _set_environment(task, environment | step.config.environment, pods[name], credentials)
            _place(task, pods[name])

    pipeline = dsl.pipeline(slimgate)
    # KFP's own setter caps this at an hour from the first try, after which no step would resume.
    for task in pipeline.pipeline_spec.root.dag.tasks.values():
        task.retry_policy.backoff_max_duration.seconds = _RETRY_SECONDS
    compiler.Compiler().compile(pipeline, str(path))


def _component(snapshot: PipelineSnapshotResponse, name: str) -> Callable[[], dsl.PipelineTask]:
    def container():  # type: ignore[no-untyped-def]  # KFP would read a return type as an output.
        arguments = ["--snapshot_id", str(snapshot.id), "--step_name", name]
        return dsl.ContainerSpec(ContainerizedOrchestrator.get_image(snapshot, name), [*POD_COMMAND, "step"], arguments)

    container.__name__ = name
    return dsl.container_component(container)


def _set_environment(
    task: dsl.PipelineTask, environment: dict[str, str], pod: KubernetesPodSettings, credentials: list[str]
) -> None:
    for name, value in (environment | {variable["name"]: variable["value"] for variable in pod.env}).items():
        task.set_env_variable(name, value)
    kubernetes.use_secret_as_env(task, ZENML_SECRET, {ZENML_KEY: ZENML_KEY})
    kubernetes.use_secret_as_env(task, CREDENTIALS_SECRET, {key: key for key in credentials}, optional=True)
    # KFP's own placeholder for the run is the same on every tick of a recurring one.
    kubernetes.use_field_path_as_env(task, RUN_VARIABLE, "metadata.labels['pipeline/runid']")


def _place(task: dsl.PipelineTask, pod: KubernetesPodSettings) -> None:
    limits = pod.resources["limits"]
    task.set_cpu_request(limits["cpu"]).set_cpu_limit(limits["cpu"])
    memory = limits["memory"]
    if "." in memory:  # KFP takes only whole numbers.
        memory = f"{math.ceil(parse_quantity(memory) / 2**20)}Mi"
    task.set_memory_request(memory).set_memory_limit(memory)
    if GPU in limits:
        task.set_accelerator_type(GPU).set_accelerator_limit(limits[GPU])
    for label, value in pod.node_selectors.items():
        kubernetes.add_node_selector(task, label, value)
    for toleration in pod.tolerations:
        kubernetes.add_toleration(task, **toleration)
    for volume, mount in zip(pod.volumes, pod.volume_mounts, strict=True):
        if (empty := volume.get("emptyDir")) is None:
            kubernetes.mount_pvc(task, volume["persistentVolumeClaim"]["claimName"], mount["mountPath"])
        else:
            kubernetes.empty_dir_mount(
                task, volume["name"], mount["mountPath"], empty.get("medium"), empty.get("sizeLimit")
            )
    # The IR has no fsGroup. With this group, a step can write to a volume that another pod's fsGroup has handed over.
    kubernetes.set_security_context(task, run_as_group=IMAGE_GROUP, run_as_non_root=True)
    if pod.image_pull_secrets:
        kubernetes.set_image_pull_secrets(task, pod.image_pull_secrets)
