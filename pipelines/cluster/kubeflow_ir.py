"""A ZenML snapshot as a Kubeflow pipeline (KFP v2 IR)."""

from collections.abc import Callable
from pathlib import Path

from kfp import compiler, dsl, kubernetes
from zenml.integrations.kubernetes.pod_settings import KubernetesPodSettings
from zenml.models import PipelineSnapshotResponse
from zenml.orchestrators import ContainerizedOrchestrator

from slimgate.pipelines.cluster.deployment import CREDENTIALS_SECRET, ZENML_KEY, ZENML_SECRET
from slimgate.pipelines.cluster.placement import GPU, POD_COMMAND

RUN_VARIABLE = "SLIMGATE_KFP_RUN"
_RETRY_SECONDS = 14 * 24 * 3600
# KFP cannot pass a whole Secret, only keys that it is told of.
_CREDENTIALS = (
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_DEFAULT_REGION", "HF_TOKEN"),
    *("MLFLOW_TRACKING_TOKEN", "MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD"),
)


def write_ir(
    snapshot: PipelineSnapshotResponse, pods: dict[str, KubernetesPodSettings], environment: dict[str, str], path: Path
) -> None:
    def slimgate() -> None:
        tasks: dict[str, dsl.PipelineTask] = {}
        for name, step in snapshot.step_configurations.items():
            task = tasks[name] = _component(snapshot, name)()
            # ZenML's cache knows the data and the hardware, and KFP's does not.
            task.set_display_name(name).set_caching_options(False)
            task.after(*(tasks[earlier] for earlier in step.spec.upstream_steps))
            if step.config.retry:
                task.set_retry(step.config.retry.max_retries)
            _set_environment(task, environment | step.config.environment, pods[name])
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


def _set_environment(task: dsl.PipelineTask, environment: dict[str, str], pod: KubernetesPodSettings) -> None:
    for name, value in (environment | {variable["name"]: variable["value"] for variable in pod.env}).items():
        task.set_env_variable(name, value)
    kubernetes.use_secret_as_env(task, ZENML_SECRET, {ZENML_KEY: ZENML_KEY})
    kubernetes.use_secret_as_env(task, CREDENTIALS_SECRET, {key: key for key in _CREDENTIALS}, optional=True)
    # KFP's own placeholder for the run is the same on every tick of a recurring one.
    kubernetes.use_field_path_as_env(task, RUN_VARIABLE, "metadata.labels['pipeline/runid']")


def _place(task: dsl.PipelineTask, pod: KubernetesPodSettings) -> None:
    limits = pod.resources["limits"]
    task.set_cpu_request(limits["cpu"]).set_cpu_limit(limits["cpu"])
    task.set_memory_request(limits["memory"]).set_memory_limit(limits["memory"])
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
    if pod.image_pull_secrets:
        kubernetes.set_image_pull_secrets(task, pod.image_pull_secrets)
