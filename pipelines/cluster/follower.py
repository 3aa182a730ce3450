"""Point a Deployment at a model's champion. If that is a change, Kubernetes replaces its pods one by one."""

import sys

from kubernetes import client
from mlflow import MlflowClient

from slimgate.pipelines.cluster.kube import open_api


def follow(api: client.ApiClient, model: str, namespace: str, deployment: str) -> None:
    number = MlflowClient().get_model_version_by_alias(model, "champion").version
    pod = {"containers": [{"name": "main", "env": [{"name": "VERSION", "value": f"/{number}"}]}]}
    client.AppsV1Api(api).patch_namespaced_deployment(deployment, namespace, {"spec": {"template": {"spec": pod}}})
    print(f"{deployment} is set to models:/{model}/{number}.")


if __name__ == "__main__":
    follow(open_api(None), *sys.argv[1:])
