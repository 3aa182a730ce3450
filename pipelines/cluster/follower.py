"""Point a Deployment at a model's champion. If that is a change, Kubernetes replaces its pods one by one."""

import os
import sys

from kubernetes import client
from mlflow import MlflowClient
from mlflow.models import Model

from slimgate.pipelines.cluster.deployment import GPU
from slimgate.pipelines.cluster.kube import open_api


def follow(api: client.ApiClient, model: str, namespace: str, deployment: str) -> None:
    number = MlflowClient().get_model_version_by_alias(model, "champion").version
    providers = Model.load(f"models:/{model}/{number}").flavors.get("onnx", {}).get("providers", [])
    needs_gpu = "CUDAExecutionProvider" in providers and os.environ.get("SLIMGATE_ALLOW_CPU") != "1"
    container = {
        "name": "main",
        "env": [{"name": "VERSION", "value": f"/{number}"}],
        "resources": {"limits": {GPU: "1" if needs_gpu else None}},  # In a patch, None takes a key away.
    }
    patch = {"spec": {"template": {"spec": {"containers": [container]}}}}
    client.AppsV1Api(api).patch_namespaced_deployment(deployment, namespace, patch)
    print(f"{deployment} is set to models:/{model}/{number}, on a {'GPU' if needs_gpu else 'CPU'}.")


if __name__ == "__main__":
    follow(open_api(None), *sys.argv[1:])
