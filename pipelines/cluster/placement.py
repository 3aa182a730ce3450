"""Which nodes each step runs on, and what its pod gets."""

import math
import posixpath
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from slimgate.core.base.errors import InputError
from slimgate.core.base.progress import log
from slimgate.core.base.secrets import OWN_VARIABLES, referenced_variables
from slimgate.core.config.recipe import Recipe
from slimgate.core.config.settings import flatten
from slimgate.core.run.table import STAGES
from slimgate.pipelines.cluster.deployment import (
    CREDENTIALS_SECRET,
    GPU,
    ZENML_SECRET,
    Deployment,
    LightPool,
    WorkPool,
    require_in_image,
)
from slimgate.steps.cache_volume import CACHE_VARIABLE, IMAGE_GROUP

GPUS_VARIABLE = "SLIMGATE_GPUS"
RUN_VARIABLE = "SLIMGATE_KFP_RUN"  # Only the pods of Kubeflow have it.
POD_COMMAND = ["python", "-P", "-m", "slimgate.pipelines.cluster.pod"]
_SCRATCH = "/scratch"
_RESTRICTED = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


@dataclass(frozen=True)
class Place:
    pool: LightPool | WorkPool
    gpus: int = 0
    ranks: int = 1  # On CPUs too, each is a process with a model of its own.


def place(step: str, recipe: Recipe, deployment: Deployment) -> Place:
    """Whatever times a model, or depends on the hardware that will serve it, runs on the serving nodes."""
    stage = next((stage for stage in STAGES if stage.name == step), None)
    nodes = stage.nodes if stage else "any" if step == "publish" else "serving"
    if nodes == "any":
        return Place(deployment.other)
    ranks = stage.gpus(recipe) if stage else 1
    if nodes == "training" or (nodes == "probing" and not recipe.probes.enabled):
        pool = deployment.training or deployment.serving
        if recipe.device == "cpu":
            return Place(pool, 0, ranks)
    else:
        pool = deployment.serving
    if pool.gpu:
        return Place(pool, 1 if recipe.device == "cpu" else ranks, ranks)
    if ranks > 1 and recipe.device != "cpu":
        raise InputError(f"{step} is to train on {ranks} GPUs, but the profile gives its nodes no `gpu`.")
    return Place(pool, 0, ranks)


def check_fit(recipe: Recipe, deployment: Deployment) -> None:
    """Refuse here what would fail in a pod."""
    serving, workload = deployment.serving, recipe.workload
    for key, value in flatten(recipe.model_dump()).items():
        if any(name.startswith(OWN_VARIABLES) for name in referenced_variables(value)):
            raise InputError(
                f"{key} holds a secret, and pods get their recipe from ZenML's database, where none may lie. "
                f"Add it to the Secret {CREDENTIALS_SECRET} as NAME, and write ${{NAME}} in its place."
            )
    if workload.device == "cuda" and not serving.gpu:
        raise InputError("workload.device is cuda, so the profile needs serving.gpu.")
    if workload.tensorrt:
        require_in_image(deployment, "tensorrt", "workload.tensorrt")
    if recipe.device == "cuda" and not (serving.gpu and (deployment.training or serving).gpu):
        raise InputError("With the device cuda, serving and training nodes both need a `gpu`. Use the device auto.")
    if workload.threads > (cores := serving.size(1).cpu):
        raise InputError(f"workload.threads is {workload.threads}, but the profile's serving.cpu is {cores:g}.")
    locations = {"data.path": recipe.data.path, "model.id": recipe.model.id, **recipe.files}
    locations |= {f"reporting_sets.{name}.path": given.path for name, given in recipe.reporting_sets.items()}
    for key, location in locations.items():
        is_path = location.startswith((".", "/", "~")) or (key != "model.id" and ":" not in location)
        volume = deployment.data
        if is_path and not (volume and PurePosixPath(posixpath.normpath(location)).is_relative_to(volume.path)):
            places = f"s3://, or the data volume at {volume.path}" if volume else "s3://, or add `data` to the profile"
            raise InputError(f"{key} is {location}, which pods cannot read. Use {places}.")
    if serving.gpu and workload.device == "cpu":
        log.warning("The serving nodes have GPUs, but their CPUs are timed. For the GPU, set workload.device=cuda.")


def pod_settings(deployment: Deployment, place: Place) -> dict[str, Any]:
    """Describes a pod in the form of ZenML's KubernetesPodSettings."""
    pool, size = place.pool, place.pool.size(place.ranks)
    limits = {"cpu": f"{size.cpu:g}", "memory": size.memory}
    tolerations = [toleration.model_dump(exclude_none=True) for toleration in pool.tolerations]
    volumes: dict[str, tuple[str, dict[str, Any]]] = {"scratch": (_SCRATCH, {"emptyDir": {}})}
    for name, volume in {"data": deployment.data, "cache": deployment.cache}.items():
        if volume:
            volumes[name] = (
                volume.path,
                {"persistentVolumeClaim": {"claimName": volume.claim, "readOnly": name == "data"}},
            )
    if isinstance(pool, WorkPool):
        volumes["shared-memory"] = "/dev/shm", {"emptyDir": {"medium": "Memory", "sizeLimit": size.shared_memory}}
    if place.gpus:
        limits[GPU] = str(place.gpus)
        tolerations.append({"key": GPU, "operator": "Exists", "effect": "NoSchedule"})
    return {
        "resources": {"requests": limits, "limits": limits},
        "node_selectors": node_selector(deployment, place),
        "tolerations": tolerations,
        "volumes": [{"name": name, **source} for name, (_, source) in volumes.items()],
        "volume_mounts": [{"name": name, "mountPath": path} for name, (path, _) in volumes.items()],
        "env": [{"name": name, "value": value} for name, value in _environment(deployment, size.cpu).items()],
        "env_from": [
            {"secretRef": {"name": ZENML_SECRET}},
            {"secretRef": {"name": CREDENTIALS_SECRET, "optional": True}},
        ],
        "labels": {"sidecar.istio.io/inject": "false"},  # A sidecar would keep a Job from ending.
        "image_pull_secrets": deployment.pull_secrets,
        "container_security_context": _RESTRICTED,
        "additional_pod_spec_args": {
            # The links of a service named zenml or mlflow would be read as those libraries' settings.
            "enable_service_links": False,
            "security_context": {"fsGroup": IMAGE_GROUP, "fsGroupChangePolicy": "OnRootMismatch"},
        },
    }


def orchestrator_pod_settings(deployment: Deployment) -> dict[str, Any]:
    small = deployment.other.model_copy(update={"cpu": 0.5, "memory": "2Gi"})
    return pod_settings(deployment.model_copy(update={"data": None, "cache": None}), Place(small))


def node_selector(deployment: Deployment, place: Place) -> dict[str, str]:
    gpu = place.pool.gpu if place.gpus and isinstance(place.pool, WorkPool) else None
    return place.pool.selector | ({deployment.gpu_label: gpu} if gpu and gpu != "any" else {})


def _environment(deployment: Deployment, cores: float) -> dict[str, str]:
    environment = {
        "ZENML_STORE_URL": deployment.zenml.inside,
        "MLFLOW_TRACKING_URI": deployment.mlflow.inside,
        "HOME": _SCRATCH,
        "TMPDIR": _SCRATCH,
        "XDG_CACHE_HOME": deployment.cache.path if deployment.cache else _SCRATCH,
        # PyTorch would start a thread for each core of the node, whatever the pod's limit. Ranks divide these.
        "OMP_NUM_THREADS": str(max(1, math.floor(cores))),
    }
    environment |= {CACHE_VARIABLE: deployment.cache.path} if deployment.cache else {}
    return environment | ({"AWS_ENDPOINT_URL": deployment.s3_endpoint} if deployment.s3_endpoint else {})
